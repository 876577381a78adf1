"""Makes docs/api.md from the signatures and docstrings: ``python -m tests.api_reference``."""

import inspect
from pathlib import Path

import torchrl_traj
import torchrl_traj.gym

PAGE = Path(__file__).parents[1] / "docs/api.md"
MODULES = torchrl_traj, torchrl_traj.functional, torchrl_traj.read, torchrl_traj.gym
UNSEEN = ("self", "_ray_trace_ctx")  # Ray adds that one to the classes that it hosts.
HEAD = """# API reference

The names on this page are public: programs that use them keep working in later releases.
Everything else is internal. `help(name)` gives each one's arguments, shapes and an example. A class
also has the public methods of its TorchRL or Gymnasium base. This page is made by
`python -m tests.api_reference`.
"""
EXTRAS = "\n## Extras\n"


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name not in UNSEEN]
    return f"`{name}{inspect.Signature(plain)}`"


def sentence(thing):
    text = " ".join(inspect.getdoc(thing).split("\n\n")[0].split())
    for markup in (":func:", ":class:", ":meth:"):
        text = text.replace(markup, "")
    return text.replace("``", "`")


def members(cls):
    """The public methods and properties that this package gives a class."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("torchrl_traj")]
    for name in dict.fromkeys(name for base in ours for name in vars(base)):
        member = inspect.getattr_static(cls, name)
        inherited = any(hasattr(base, name) for base in cls.__mro__ if base not in ours)
        if any(name in vars(base) for base in ours if base.__name__ == "Transitions"):
            continue
        if name.startswith("_") or (inherited and name not in ("add", "extend", "step", "reset")):
            continue
        if isinstance(member, property):
            yield f"- `{name}`: {sentence(member)}"
        elif inspect.isfunction(member) or isinstance(member, classmethod):
            yield f"- {signature(name, getattr(cls, name))}: {sentence(getattr(cls, name))}"


def page():
    lines = [HEAD]
    for module in MODULES:
        lines.append(f"## `{module.__name__}`\n")
        for name in sorted(set(module.__all__) - {"functional", "read"}, key=str.lower):
            thing = getattr(module, name)
            is_class = inspect.isclass(thing)
            called = signature(name, thing.__init__ if is_class else thing)
            lines.append(f"### {name}\n")
            lines.append(f"{called}\n\n" * (name != "Steps") + f"{sentence(thing)}\n")
            if is_class and (found := list(members(thing))):
                lines.append("\n".join(found) + "\n")
    return "\n".join(lines) + EXTRAS + PAGE.read_text().partition(EXTRAS)[2]


if __name__ == "__main__":
    PAGE.write_text(page())
