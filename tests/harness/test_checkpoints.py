"""Checkpoints as 0.1.0 wrote them."""

import sys
from pathlib import Path
from types import ModuleType

import pytest

import sweep
from sweep.store.checkpoints import decode_state, encode_state


@pytest.mark.parametrize("suffix", [".pickle", ".pt"])
def test_state_with_classes_under_old_module_names_loads(suffix, monkeypatch):
    import torch

    state = {
        "input": sweep.Input("1234", Path("trials/12"), {"lr": 0.1}, {"loss": 2}),
        "context": sweep.Context(None, (0,), 1, {}, None),
    }
    with monkeypatch.context() as patch:
        for name, moved_class in {"sweep.trial": sweep.Input, "sweep.study": sweep.Context}.items():
            patch.setitem(sys.modules, name, module := ModuleType(name))
            setattr(module, moved_class.__name__, moved_class)
            patch.setattr(moved_class, "__module__", name)
        if suffix == ".pickle":
            patch.delitem(sys.modules, "torch")
        else:
            state["weight"] = torch.tensor(3)
        content, actual_suffix = encode_state(state)
    assert actual_suffix == suffix
    assert b"sweep.trial" in content
    assert decode_state(content, suffix, lambda: torch.device("cpu")) == state
    assert "sweep.trial" not in sys.modules
