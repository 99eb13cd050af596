"""An attempt's caveats in words, for the command line and for an executor alike."""

import os

from matrix.model.outcome import KilledProcesses

HOW_TO_WAIT = (
    "To wait for them, drop the `&` or end the command with `wait`. "
    "For `>(...)`, write `(COMMAND) 3>&1 | cat`."
)


def killed_in_words(killed: KilledProcesses) -> str:
    commands = "; ".join(map(os.fsdecode, killed.commands))
    if killed.processes == len(killed.commands):
        return commands
    return f"{commands} ({killed.processes:,} processes in all)"


def unmet_in_words(unmet: tuple[str, ...]) -> str:
    return (
        f"did not get all the settings of the submitter's shell: {'; '.join(unmet)}.\n"
        "A task cannot have more than its node was started with. Start the cluster with your "
        "settings, or submit with the node's."
    )
