"""Checks an uploaded archive's config, whose fields may be meant for a repository of several versions."""

from typing import Any

import msgspec

from opserve.runtime.core.bundle import CONFIG, MANIFEST, Bundle, Manifest, VersionSettings, inside
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.files import archives
from opserve.runtime.triton import checksums, schema


def check(bundle: Bundle) -> None:
    """Raises if serving the upload would ignore a part of its config. It blocks.

    Only new uploads are checked, since what is in the store must always open. An export or a variant, known
    by its manifest, has a config that describes the folder which it first came from, so that passes too.
    """
    root, files = bundle.root, archives.files_in(bundle.root)
    if MANIFEST in files:
        return _check_manifest(msgspec.json.decode(files[MANIFEST].read_bytes()))
    if CONFIG not in files:
        if misplaced := [name for name, path in files.items() if path.name == CONFIG]:
            raise InvalidError(f"'{misplaced[0]}' would be ignored; move it to the top of the archive")
        return
    schema.check(config := schema.read(root / CONFIG))
    policy = config.version_policy.WhichOneof("policy_choice")
    versions = {top for name in files if (top := name.partition("/")[0]).isdecimal()}
    if policy in ("latest", "specific") or (policy and len(versions) > 1):
        raise InvalidError(
            "the config's 'version_policy' cannot apply to an upload, which adds one version, served until "
            "it is deleted; remove the field, or serve the folder as a PATH"
        )
    if bundle.model and (filename := config.default_model_filename):
        named = inside(root, filename, "default_model_filename").relative_to(root)
        if not any(str(each).endswith(f"/{named}") for each in (bundle.model, bundle.model.parent)):
            raise InvalidError(
                f"the config's 'default_model_filename' is '{filename}', but the archive's model is "
                f"'{bundle.model.relative_to(root)}'; keep only the model to serve, or remove the field"
            )
    checksums.verify(checksums.expected(config, root), root)


def _check_manifest(manifest: dict[str, Any]) -> None:
    for given, kind in ((manifest, Manifest), (manifest.get("settings", {}), VersionSettings)):
        if unknown := sorted(given.keys() - set(kind.__struct_fields__)):
            raise InvalidError(f"the archive's {MANIFEST} has the unknown field '{unknown[0][:200]}'")


def as_served(config: schema.Config | None) -> schema.Config | None:
    """Returns the config to report for a stored version. Every stored version is served, so it says so."""
    if config is not None:
        config.version_policy.all.SetInParent()
    return config
