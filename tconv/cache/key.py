"""What an entry is filed under. Each subject, such as the convolutions, has a type of key of its own."""

from typing import NamedTuple, Protocol, TypeVar

FIRST_SUBJECT = "convolution"
"""That of the entries which name none."""


class Key(Protocol):
    """A named tuple of two named tuples, whose fields are JSON values.

    Their values, in order, are hashed for a cache's file names, so a released field must stay as it is.
    """

    @property
    def identity(self) -> NamedTuple:
        """What must be equal for an entry to serve a problem."""

    @property
    def bucket(self) -> NamedTuple:
        """What may differ, when the problem has no entry of its own."""

    @property
    def kind(self) -> str:
        """The pass, as files name it."""

    @property
    def layer_name(self) -> str:
        """For an entry that does not name its layer."""

    @property
    def pass_name(self) -> str:
        """The same for its pass."""

    @property
    def details(self) -> str:
        """What a message says after those two."""

    @property
    def brief(self) -> str:
        """The same for one line of a table."""

    @property
    def label(self) -> str:
        """A few words for the name of the identity's folder. Only entries of one label can be borrowed."""

    @property
    def sizes(self) -> tuple[int, ...]:
        """The bucket's sizes, such as the batch. There is one at least, and each is positive."""

    @property
    def form(self) -> tuple[object, ...]:
        """The rest of the bucket. A config that fails at one size is taken to fail for the whole form."""

    @property
    def layouts(self) -> tuple[str, ...]:
        """The part of the form that a workload cannot always foresee."""

    def distance(self, other: "Key") -> float:
        """From a key of the same identity, in doublings of the sizes. Infinity if its entry cannot serve."""

    def unlikeness(self, other: "Key") -> float:
        """How poor a guide any other key's winner is to this one's search. Infinity if it is none."""


_Key = TypeVar("_Key", bound=Key)

KEY_TYPES: dict[str, type] = {}
"""By the name of their subject in a file."""
CONFIG_TYPES: dict[str, object] = {}
"""The annotation that each subject's configs are held to."""


def register(subject: str, key_type: type[_Key], config_type: object = dict[str, int]) -> None:
    """Lets the cache read and write the entries of a subject."""
    KEY_TYPES[subject], CONFIG_TYPES[subject] = key_type, config_type


def title(layer_name: str, pass_name: str, details: str) -> str:
    """How all output names a pass of a layer."""
    return " ".join(filter(None, (layer_name, pass_name, details)))


def subject_of(key: Key) -> str:
    return next(subject for subject, key_type in KEY_TYPES.items() if type(key) is key_type)
