"""Layers that are too large to hold together are judged from disk, with the same results."""

import polu_export
from polu_export.parity import layers
from polu_export.util.memory import Shelf


def test_layers_on_disk_give_the_same_verdict(package, monkeypatch):
    before, stored, update = polu_export.check(package, files="fast"), [], Shelf.update
    monkeypatch.setattr(layers, "_HELD_VALUES", 1)
    monkeypatch.setattr(Shelf, "update", lambda *given: stored.append(update(*given)))
    after = polu_export.check(package, files="fast")
    assert after.passed
    assert len(stored) >= len(before.files[-1].layers) > 10
    assert [x.name for x in after.files[-1].layers] == [x.name for x in before.files[-1].layers]
