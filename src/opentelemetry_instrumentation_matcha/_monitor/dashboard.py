"""The live screen."""

from __future__ import annotations

import itertools
import os
import signal

from .._doctor.findings import captured_warnings
from .._messages import say
from .events import Events
from .frame import screen
from .output import Output
from .snapshot import Snapshot
from .terminal import Terminal


def show(events: Events, output: Output) -> None:
    """Until `q` is pressed. The terminal is taken only once there is something to show, and not for an error."""
    first = next(event for event in events if isinstance(event, Snapshot))
    terminal = Terminal(output)
    with captured_warnings() as warnings:  # they would be lost with the screen
        try:
            terminal.take()
            terminal.listen(events.press)
            _keep_drawing(terminal, first, events)
        finally:
            events.end()
            terminal.give_back()
            for warning in warnings:
                say(warning)


def _keep_drawing(terminal: Terminal, snapshot: Snapshot, events: Events) -> None:
    shows_graphs = True
    for event in itertools.chain([snapshot], events):
        if isinstance(event, Snapshot):
            snapshot = event
        elif event == "quit":
            return
        elif event == "switch":
            shows_graphs = not shows_graphs
        elif event == "suspend":
            terminal.give_back()
            os.kill(os.getpid(), signal.SIGSTOP)
            terminal.take()
        terminal.draw(screen(snapshot, *terminal.size, shows_graphs=shows_graphs), afresh=event == "redraw")
