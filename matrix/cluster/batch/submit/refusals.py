"""What to type instead of an option of sbatch or qsub that a policy cannot take."""

from matrix.model.errors import InputError

TIME = "Give the time limit as --time, before the `--`."
NODES = "Give the nodes of each allocation as --nodes-each, before the `--`."
NAME = "MATRIX finds its jobs by their names. Give the policy a --name, before the `--`."
ARRAY = "Give the number of nodes in all as --max-nodes, before the `--`."
DEPENDENCY = "MATRIX keeps to --max-nodes with dependencies of its own. Leave it out."
SCRIPT = "MATRIX writes the script. Give commands to run first as --setup, before the `--`."
WAITING = "Nobody is there to wait for the job or to type into it. Leave it out."
HOLD = "Leave it out, and use `matrix alloc pause` to stop the requests."
OUTPUT = "Each job's output goes to allocations/ in the cluster directory. Leave it out."
NO_ID = "MATRIX needs the id of a submitted job. Leave it out."
DRY_RUN = "To see the request without making it, give --dry-run before the `--`."
REQUEUE = "A job that runs twice would overrun the budget. Leave out either it or --budget."
USER = "The jobs must run as the owner of the cluster directory. Leave it out."


def refusal(program: str, typed: str, advice: str) -> InputError:
    return InputError(f"a policy cannot pass {typed} to {program}. {advice}")
