"""The exceptions that callers see, and those by which a runner says that a model did not run."""

from normfold.records import Report


class InputError(ValueError):
    """A model, data file or option cannot be used. The message names the cause and the way out."""


class ParityError(Exception):
    """`optimize` withheld its result: the models differ, or a required check could not tell."""

    def __init__(self, report: Report) -> None:
        super().__init__(report.explanation)
        self.report = report

    def __reduce__(self) -> tuple[type["ParityError"], tuple[Report]]:
        return type(self), (self.report,)  # So that it can cross from one process to another.


class RunError(Exception):
    """A runner refused a model or an input. It ends in a report, never in the caller's hands."""


class Crash(RunError):
    """onnxruntime died or hung, so there is no point in trying other inputs."""


class OutOfMemory(RunError):
    """The model may well run on smaller inputs."""

    def __init__(self) -> None:
        super().__init__("onnxruntime ran out of memory; give smaller sizes with --shape")


class LoadError(RunError):
    """The runtime does not take the model at all, as when it lacks one of its ops."""


class TimedOut(Crash):
    """The runtime gave no answer within the limit, which says nothing against the model."""


class Killed(Crash):
    """The system ended the runtime, which says nothing against the model either."""

    def __init__(self) -> None:
        super().__init__(
            "onnxruntime was killed, as happens when memory runs out; "
            "give smaller sizes with --shape"
        )
