"""`tconv.adopt`: the check, the search and the cache for every Triton kernel of a process."""

from collections.abc import Mapping, Sequence

from tconv.adoption.scope import Scope
from tconv.runtime import eligibility


def adopt(
    include: Sequence[str] | None = None,
    exclude: Sequence[str] = (),
    bucket: Mapping[str, Sequence[str]] | None = None,
) -> None:
    """Treats the kernels of `triton.autotune` as those of `tconv.autotune`, before or after their import.

    `include` and `exclude` have glob patterns for a kernel's module, its name, or "module.name".
    `bucket` maps such a pattern to the keys to round up to powers of two, as in `{"fla.*": ["NB"]}`.
    A later call replaces an earlier one's arguments. Where tconv cannot tune a kernel, Triton does.
    """
    scope = Scope.of(include, exclude, bucket)
    if eligibility.has_triton():
        from tconv.adoption import hooks

        hooks.install(scope)


def release() -> None:
    """Gives the adopted kernels back to Triton, which tunes them anew."""
    if eligibility.has_triton():
        from tconv.adoption import hooks

        hooks.remove()
