"""Build, share, load, quantize and export the models around the head.

Names load on first use, so the configuration helpers import no framework.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyshard.models.config import dump_config, load_config, strict_update
    from pyshard.models.exporting.pipeline import export
    from pyshard.models.extras import (
        check_nncf_is_enabled,
        get_nncf_version,
        is_accuracy_aware_training_set,
        is_nncf_enabled,
    )
    from pyshard.models.loading import load_checkpoint
    from pyshard.models.module_config import ModuleConfig
    from pyshard.models.modules import count_parameters
    from pyshard.models.names import get_class, get_module
    from pyshard.models.quantization import quantize, restore_quantized
    from pyshard.models.registry import ModuleRegistry, create_module, register_module, save_modules
    from pyshard.tracing import is_in_nncf_tracing, nncf_trace, no_nncf_trace

__all__ = [
    "ModuleConfig",
    "ModuleRegistry",
    "check_nncf_is_enabled",
    "count_parameters",
    "create_module",
    "dump_config",
    "export",
    "get_class",
    "get_module",
    "get_nncf_version",
    "is_accuracy_aware_training_set",
    "is_in_nncf_tracing",
    "is_nncf_enabled",
    "load_checkpoint",
    "load_config",
    "nncf_trace",
    "no_nncf_trace",
    "quantize",
    "register_module",
    "restore_quantized",
    "save_modules",
    "strict_update",
]

_CONTENTS = {
    "models.config": ("dump_config", "load_config", "strict_update"),
    "models.exporting.pipeline": ("export",),
    "models.extras": (
        "check_nncf_is_enabled",
        "get_nncf_version",
        "is_accuracy_aware_training_set",
        "is_nncf_enabled",
    ),
    "models.loading": ("load_checkpoint",),
    "models.module_config": ("ModuleConfig",),
    "models.modules": ("count_parameters",),
    "models.names": ("get_class", "get_module"),
    "models.quantization": ("quantize", "restore_quantized"),
    "models.registry": ("ModuleRegistry", "create_module", "register_module", "save_modules"),
    "tracing": ("is_in_nncf_tracing", "nncf_trace", "no_nncf_trace"),
}
_HOMES = {name: home for home, names in _CONTENTS.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pyshard.models' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"pyshard.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
