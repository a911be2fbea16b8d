"""The exceptions that callers of normfold see."""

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
