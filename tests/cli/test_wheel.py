"""The wheel holds the whole package, and its command runs away from the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import ramet

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=CHECKOUT, check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def run_installed(wheel):
    """Runs the wheel's command, and also returns the files of the modules that it imported."""
    target = wheel.parent / "installed"
    install = ["install", "--no-deps", "--no-index", "--no-compile", "--target", target, wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)

    def run(*arguments):
        process = subprocess.run(
            [sys.executable, "-v", target / "bin" / "ramet", *arguments],
            cwd=wheel.parent,
            env=os.environ | {"PYTHONPATH": str(target)},
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stderr[-5000:]
        assert str(CHECKOUT / "src" / "ramet") not in process.stderr
        return process.stdout, process.stderr

    return run


def test_the_wheel_is_pure_and_complete(wheel):
    source = CHECKOUT / "src"
    expected = {path.relative_to(source).as_posix() for path in source.rglob("*.py")}
    expected |= {"ramet/py.typed", f"ramet-{ramet.__version__}.dist-info/licenses/LICENSE"}
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert expected <= set(archive.namelist())


def test_help_and_version_import_no_model_code(run_installed):
    assert run_installed("--version")[0] == f"ramet {ramet.__version__}\n"
    out, imports = run_installed("generate", "--help")
    assert "--max-model-len" in out and "import 'typer'" in imports
    for slow in ("torch", "transformers", "fastapi", "pyarrow", "ray", "rich.progress"):
        assert f"import '{slow}'" not in imports


def test_the_installed_command_generates(run_installed, smol_folder):
    flags = "--raw", "--temperature", "0", "--stop", "6"
    assert run_installed("generate", smol_folder, "1, 2, 3,", *flags)[0] == " 4, 5, \n"
