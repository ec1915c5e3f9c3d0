"""Every released name and argument is still there.

This is `griffe check`, called as a library so that what is private may change: the command would
object when a private base class moves. griffe reads the compiled classes from their stubs, so the
names are also looked up in the running package.
"""

import inspect
import pkgutil
from pathlib import Path

import pytest

import aiordma

pytestmark = [pytest.mark.release, pytest.mark.soft]

# Only the library makes these, so their constructors are private.
MADE_BY_THE_LIBRARY = {
    "aiordma": "CQ ConnectRequest Device Listener QP Region",
    "aiordma.messages": "Connection Listener",
    "aiordma.pyverbs": "AdoptedCQ AdoptedQP",
    "aiordma.rpc": "Client Connection Listener Stream",
    "aiordma.streams": "Listener Server Stream",
}
PRIVATE_CONSTRUCTORS = {
    f"{module}.{name}.__init__"
    for module, names in MADE_BY_THE_LIBRARY.items()
    for name in names.split()
}
PRIVATE_SPECIALS = {"__all__", "__del__", "__getattr__", "__post_init__", "__slots__"}


def load(folder):
    import griffe

    return griffe.load(
        "aiordma",
        search_paths=[folder],
        try_relative_path=False,
        allow_inspection=False,
        resolve_aliases=True,
        resolve_external=False,
    )


def public_objects(parent, prefix="aiordma"):
    """Each object under the path by which a user reaches it, inherited members too."""
    for name, member in parent.all_members.items():
        path = f"{prefix}.{name}"
        if member.is_public and name not in PRIVATE_SPECIALS and path not in PRIVATE_CONSTRUCTORS:
            target = member.final_target if member.is_alias else member
            yield path, target
            if target.is_module or target.is_class:
                yield from public_objects(target, path)


@pytest.fixture
def released(release):
    return dict(public_objects(load(release.source)))


def breakages(path, old, new):
    """Members are left to their own paths, and bases to `test_classes_keep_their_public_bases`."""
    import griffe

    if new is None:
        return [f"{path} was removed"]
    if old.kind is not new.kind:
        return [f"{path} was a {old.kind.value}, and is a {new.kind.value}"]
    if not old.is_function:
        return []
    holders = griffe.Module("old"), griffe.Module("new")
    for holder, function in zip(holders, (old, new), strict=True):
        holder.set_member("function", griffe.Alias("function", function))
        holder.exports = ["function"]
    found = [
        f"{path}({getattr(one.old_value or one.new_value, 'name', '')}): {one.kind.value}"
        for one in griffe.find_breaking_changes(*holders)
        if one.kind is not griffe.BreakageKind.PARAMETER_CHANGED_DEFAULT or is_literal(one)
    ]
    # griffe supposes that `**options` takes any keyword that has gone.
    return found or [
        f"{path}({name}): Parameter was removed"
        for name in named_parameters(old)
        if name not in new.parameters
    ]


def is_literal(breakage):
    """A default that is a private constant may be renamed."""
    return all(isinstance(one.default, str) for one in (breakage.old_value, breakage.new_value))


def named_parameters(function):
    kinds = "positional or keyword", "keyword-only"
    names = [one.name for one in function.parameters if one.kind.value in kinds]
    return [name for name in names if name not in ("self", "cls")]


def test_griffe_sees_compiled_and_inherited_members(released):
    assert "imm" in released["aiordma.QP.send"].parameters
    assert "aiordma.RemoteRegion.from_bytes" in released
    assert "aiordma.Region.remote" in released
    assert "aiordma.messages.Connection.aclose" in released
    assert "aiordma.streams.Stream.receive" in released
    assert "aiordma.QPOptions.recv_size" in released


def test_griffe_finds_no_breaking_change(released):
    today = dict(public_objects(load(Path(aiordma.__file__).parent.parent)))
    found = [one for path, old in released.items() for one in breakages(path, old, today.get(path))]
    assert not found, "\n".join(found)


def running(released):
    """What can be imported without Dask."""
    return {path: old for path, old in released.items() if not path.startswith("aiordma.dask")}


def test_the_running_package_has_what_its_stubs_say(released):
    missing = []
    for path, old in running(released).items():
        if old.is_attribute and "property" not in old.labels and old.filepath.suffix != ".pyi":
            continue  # it may be set on instances only
        try:
            new = pkgutil.resolve_name(path)
        except AttributeError:
            missing.append(path)
            continue
        if old.is_function and hasattr(new, "__code__"):
            parameters = inspect.signature(new).parameters
            missing += [f"{path}({one})" for one in named_parameters(old) if one not in parameters]
    assert not missing, "\n".join(missing)


def test_classes_keep_their_public_bases(released):
    """Such as those by which an error is caught."""
    public = {old.path: path for path, old in released.items() if old.is_class}
    checked = []
    for path, old in running(released).items():
        for ancestor in [old, *old.mro()] if old.is_class else ():
            for base in ancestor.bases:
                name = base.canonical_path
                if name.startswith("aiordma."):
                    name = public.get(old.modules_collection[name].canonical_path)
                elif name.startswith("typing."):
                    name = None
                if name is not None:
                    kind = pkgutil.resolve_name(name if "." in name else f"builtins.{name}")
                    assert issubclass(pkgutil.resolve_name(path), kind), f"{path} is no {name}"
                    checked.append((path, name))
    assert ("aiordma.ConnectError", "ConnectionError") in checked
    assert ("aiordma.rpc.RemoteError", "aiordma.RdmaError") in checked
