"""Threads whose order a test fixes."""

import threading
from concurrent.futures import Future


def start(action, name=None):
    """Runs `action` on a new thread, whose outcome is the future's."""
    outcome = Future()

    def work():
        try:
            outcome.set_result(action())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work, name=name).start()
    return outcome


def in_turn(actions, order):
    """A thread for each action. They start as listed, and act one by one in `order`."""
    turns = [threading.Event() for _ in actions]
    pairs = zip(turns, actions, strict=True)
    outcomes = [start(lambda turn=turn, act=act: turn.wait(60) and act()) for turn, act in pairs]
    for index in order:
        turns[index].set()
        outcomes[index].exception(60)
    return outcomes
