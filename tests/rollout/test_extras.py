import importlib
import subprocess
import sys

import pytest


def test_what_needs_no_extra_imports_without_any():
    program = (
        "import sys; sys.modules.update(ray=None, trl=None, peft=None); "
        "import ramet.rollout.ipc, ramet.rollout.buckets; ramet.rollout.create_engines"
    )
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.stderr.endswith("needs ray: pip install 'ramet[ray]'\n")


def test_the_adapter_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    monkeypatch.delitem(sys.modules, "ramet.rollout.trl", raising=False)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'ramet\[trl\]'"):
        importlib.import_module("ramet.rollout.trl")
