"""Triton's interpreter patches its language again at each inner call, and that is slow."""

from triton.runtime import interpreter


def patch_once_a_launch(monkeypatch):
    patch, run, patched = interpreter._patch_lang, interpreter.InterpretedFunction.run, set()

    def patch_if_new(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def run_afresh(*arguments, **options):
        patched.clear()
        return run(*arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_if_new)
    monkeypatch.setattr(interpreter.InterpretedFunction, "run", run_afresh)
