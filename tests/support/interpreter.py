"""Mends two faults of Triton's interpreter."""

from triton.runtime import interpreter


def keep_comparisons_boolean(monkeypatch):
    """A comparison of scalars has its operands' type, so Triton 3.9 refuses it as a mask."""
    splat = interpreter.InterpreterBuilder.create_splat

    def splat_in_own_type(builder, kind, scalar):
        spread = splat(builder, kind, scalar)
        if scalar.data.dtype == bool:
            spread.data = spread.data.astype(bool)
        return spread

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_splat", splat_in_own_type)


def patch_once_a_launch(monkeypatch):
    """It patches its language again at each inner call, and that is slow."""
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
