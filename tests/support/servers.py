"""Real `ramet serve` processes, and a tiny model for them that can call a tool."""

import itertools
import os
import re
import subprocess
import sys
import time

import httpx
import psutil
import transformers
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file

from support.models import edit_json, save_tiny_model

# What the model says, a token each, once a prompt ends with the first.
SCRIPT = [
    "<think>",
    "\nI need the weather.\n",
    "</think>",
    "\n\nOne moment.\n",
    "<tool_call>",
    '\n{"name": "weather", "arguments": {"city": "Paris"}}\n',
    "</tool_call>",
    "<|im_end|>",
]
TEMPLATE = """\
{%- if tools %}<|im_start|>system
Call these within <tool_call>: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls -%}
<tool_call>{{ call.function | tojson }}</tool_call>{% endfor -%}
<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if tools or enable_thinking %}<think>{% endif %}{% endif %}"""


def save_chat_model(folder, smol_folder):
    """Random, with SmolLM2's tokenizer, except that each token of SCRIPT leads to the next."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol_folder)
    tokenizer.add_tokens(SCRIPT[:-1])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    ids = tokenizer.convert_tokens_to_ids(SCRIPT)
    shape = {"vocab_size": len(tokenizer), "hidden_size": 32, "num_hidden_layers": 2}
    save_tiny_model("qwen3", folder, eos_token_id=ids[-1], **shape)
    edit_json(folder / "generation_config.json", do_sample=True, top_k=1)

    weights = load_file(folder / "model.safetensors")
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    reserved = len(SCRIPT)  # Dimensions that only the script's embeddings write to.
    embedding[:, :reserved] = 0
    head[ids] = 0
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[:reserved] = 0
    for dimension, (token, following) in enumerate(itertools.pairwise(ids)):
        embedding[token, dimension], head[following, dimension] = 1000, 20
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def wait_until(condition, seconds=120):
    """The condition's first true value. The limit is only there to end a test that hangs."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Server:
    """Listening once entered, but not ready until `wait_ready`."""

    def __init__(self, model, log_path, *flags, key=None):
        self.key, self._log_path = key, log_path
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._command = [sys.executable, "-m", "ramet", "serve", model, "--port", 0, *flags]
        self._command += ["--device", "cpu", "--dtype", "float32"]

    def __enter__(self):
        environment = {name: v for name, v in os.environ.items() if name != "RAMET_API_KEY"}
        with self._log_path.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, self._command)),
                env=environment | ({"RAMET_API_KEY": self.key} if self.key else {}),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.url = self.wait_for_log(r"listening on (\S+)")[1]
        self.http = httpx.Client(base_url=self.url, headers=self.headers, timeout=120)
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.process.kill()
        self.process.wait()

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_for_log(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.log)
            assert match or not ended, self.log
            return match

        return wait_until(found)

    def wait_ready(self):
        self.wait_for_log("ready: serving")
        return self

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def metrics(self):
        """By name without the prefix, followed by any label values: `kv_cache_slots free`."""
        return {
            " ".join([sample.name.removeprefix("ramet:"), *sample.labels.values()]): sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
        }

    def wait_idle(self):
        busy = ("queue_length", "num_requests_running", "num_requests_waiting")
        wait_until(lambda: not any(map(self.metrics().get, busy)))
        return self.metrics()
