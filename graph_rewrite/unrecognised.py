"""Why a model is refused."""

from boxforge.errors import InputError


class UnrecognisedError(InputError):
    """The model's tail is not one that can be replaced with certainty."""

    def __init__(self, nearest_miss: str) -> None:
        super().__init__(f"cannot convert this model: {nearest_miss}")
        self.nearest_miss = nearest_miss


class UndecodedError(UnrecognisedError):
    """The model's outputs are not boxes and scores yet."""
