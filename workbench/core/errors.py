"""Why a configuration cannot run. Each error names the status that its trial gets."""


class Refusal(ValueError):
    """A kernel does not take this problem or this configuration."""

    status = "refused"


class OutOfResources(Refusal):
    """A configuration needs more shared memory or registers than the chip has."""

    status = "out_of_resources"


class CompileError(RuntimeError):
    """The compiler rejected a kernel."""

    status = "compile_error"
