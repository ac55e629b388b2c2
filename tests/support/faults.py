import pytest


def interrupted(monkeypatch, owner, name, after, run):
    """Call `run`, with Ctrl-C arriving once `owner.name` has been called `after` times."""
    original, calls = getattr(owner, name), []

    def counted(*args, **kwargs):
        if len(calls) == after:
            raise KeyboardInterrupt
        calls.append(None)
        return original(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, counted)
        run()
