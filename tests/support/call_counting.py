"""Counts the calls that a model makes to its back end."""


def counting(monkeypatch, owner, name):
    calls, inner = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or inner(*arguments))
    return calls
