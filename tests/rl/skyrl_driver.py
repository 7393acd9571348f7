"""Drives a server through SkyRL's own clients. Run by SkyRL's Python, which has no Ramet.

Reads a task as JSON from its argument, and prints what it saw as JSON.
"""

import asyncio
import json
import sys

from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import (
    RemoteInferenceClient,
)
from skyrl.backends.skyrl_train.weight_sync.control_plane import SkyrlWeightSyncClient

# As SkyRL's generator sends them.
SAMPLING = {"min_tokens": 1, "skip_special_tokens": True, "include_stop_str_in_output": True}
SAMPLING |= {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "stop": None}


async def drive(url, model, prompts, sampling, folder):
    client = RemoteInferenceClient(
        proxy_url=url, server_urls=[url], data_parallel_size=1, model_name=model
    )
    sync, seen = SkyrlWeightSyncClient([url]), {}

    def generate(prompts=prompts, **changes):
        batch = {"prompt_token_ids": prompts, "sampling_params": SAMPLING | sampling | changes}
        return asyncio.create_task(client.generate(batch))

    async def until_queued(gauge):
        session = await client._get_session()
        while True:
            async with session.get(f"{url}/metrics") as reply:
                if f"ramet:num_requests_{gauge} {len(prompts)}.0" in await reply.text():
                    return

    seen["world_size"] = await client.get_world_size()
    seen["text"] = await client.detokenize(await client.tokenize(["a ramet"]))
    seen["first"] = await generate()
    seen["crowd"] = (await generate(prompts[:1] * 512, max_tokens=1))["stop_reasons"]

    await client.pause_generation()
    waiting = generate()
    await until_queued("waiting")
    sync.reset_prefix_cache()
    sync.resume_generation()
    seen["paused"] = await waiting

    running = generate(max_tokens=450)
    await until_queued("running")
    await client.sleep(level=1)
    seen["aborted"], seen["asleep"] = await running, await client.is_sleeping()
    await client.wake_up()
    seen["woken"] = await generate()

    await client.sleep(level=2)
    await client.wake_up(tags=["weights"])
    sync.start_weight_update()
    try:
        sync.update_weights({"names": [], "dtype_names": [], "shapes": [], "ipc_handles": []})
    except RuntimeError as error:
        seen["refusal"] = str(error)
    sync.start_weight_update()
    await client._post(f"{url}/update_weights", {"path": folder})
    sync.finish_weight_update("next")
    await client.wake_up(tags=["kv_cache"])
    await client.reset_prefix_cache()
    seen["updated"], seen["still_asleep"] = await generate(), await client.is_sleeping()
    sync.close()
    await client.teardown()
    return seen


if __name__ == "__main__":
    print(json.dumps(asyncio.run(drive(**json.loads(sys.argv[1])))))
