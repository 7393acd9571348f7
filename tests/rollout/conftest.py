import pytest
import ray
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from support.models import VOCABULARY, save_tiny_model


@pytest.fixture(scope="module")
def policy_folder(tmp_path_factory):
    """A tiny model whose tokens are the words w0 to w255."""
    folder = save_tiny_model("qwen3-yarn", tmp_path_factory.mktemp("policy"), num_hidden_layers=2)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w1"
    )
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def cluster():
    """Its four GPUs exist only in Ray's books, so every worker runs on the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # These two keep Ray's processes, and this one, on the loopback address.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        patch.setenv("RAY_worker_niceness", "0")  # Or they starve on a busy machine.
        patch.setenv("RAY_enable_worker_prestart", "0")
        patch.setenv("RAY_prestart_worker_first_driver", "0")
        patch.setenv("CUDA_VISIBLE_DEVICES", "60,61,62,63")
        ray.init(
            address="local",
            num_cpus=8,
            num_gpus=4,
            resources={"TPU": 0},
            object_store_memory=2**27,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
        )
    yield
    ray.shutdown()
