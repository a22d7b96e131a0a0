"""What wrappers and NNCF do to the keys of a state dict."""

from collections.abc import Iterable

from pyshard.private_api import COMPILED_CHILD, NNCF_HOOKS

# Of DDP, and of NNCF before 2.5.
_OUTER_WRAPPERS = ("module.", "nncf_module.")
# What a wrapper, on a model or on any submodule, calls the module inside it.
WRAPPERS = ("module", "nncf_module", COMPILED_CHILD)
_MXNET_KINDS = ("arg:", "aux:")


def is_nncf_key(key: str) -> bool:
    """Whether NNCF, of any version, added this entry to a state dict."""
    return (
        NNCF_HOOKS in key
        or ".pre_ops." in key
        or key.startswith(("_nncf.", "external_quantizers."))
        or key.endswith(".nncf_padding_value")
    )


def plain_names(keys: Iterable[str]) -> dict[str, str]:
    """Each key without what DDP, torch.compile, NNCF 2.4 and MXNet put into it."""
    names = {}
    for key in keys:
        name = key.replace(f"{COMPILED_CHILD}.", "")
        names[key] = name.partition(":")[2] if name.startswith(_MXNET_KINDS) else name
    while wrapper := _common_wrapper(names.values()):
        names = {key: name.removeprefix(wrapper) for key, name in names.items()}
    return names


def without_wrappers(name: str) -> str:
    """At any depth. A module may really be called "module", so two names can become one."""
    *modules, leaf = name.split(".")
    return ".".join([*(module for module in modules if module not in WRAPPERS), leaf])


def _common_wrapper(names: Iterable[str]) -> str | None:
    own = [name for name in names if not is_nncf_key(name)]
    for wrapper in _OUTER_WRAPPERS:
        if own and all(name.startswith(wrapper) for name in own):
            return wrapper
    return None
