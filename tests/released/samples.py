"""A value of each record and message of format 1, under the name that it had in that release.

Fields are given by keyword and differ from each other, so two that change places are noticed.
"""

from matrix.daemon.epoch import PrivatePart
from matrix.daemon.heartbeat import Heartbeat
from matrix.futures import wire
from matrix.launcher.mpi import piece_messages
from matrix.model import job, launcher_messages, pattern, records, settings
from matrix.model import node_requests as n
from matrix.model import peer_messages as p
from matrix.model import requests as r
from matrix.model.command import Command
from matrix.model.outcome import Outcome, OutputFile
from matrix.model.resources import Amount, Demand
from matrix.model.states import Crashes
from matrix.planning.prediction import Sample
from zht import messages as z
from zht import table, view
from zht.membership.paxos import Vote
from zht.replication.service_host import DedupRecord

MEMBER = view.Member(name="a", incarnation=2, address="c", host="d", info=b"e", draining=True)
DEPARTURE = view.Departure(member=MEMBER, lost=True)
VIEW = view.View(
    number=1,
    members=(MEMBER,),
    copies=(("a",),),
    learners=((),),
    wanted_copies=2,
    departed=(DEPARTURE,),
    council=("a",),
    wanted_voters=3,
)
STEP = view.ViewStep(
    departures=(DEPARTURE,),
    draining=("a",),
    joining=(MEMBER,),
    copies=(("b",),),
    learners=(("c",),),
    council=("d",),
)
POSITION = z.Position(view=1, sequence=2, keys=(b"c",))
PLACEHOLDER = pattern.Placeholder(column=1, part="//", quoting="word")
PATTERN = pattern.Pattern(fragments=(PLACEHOLDER,))
AMOUNT = Amount(counts={"a": 2})
COMMAND = Command(words=(PATTERN,), script=PATTERN, shown=PATTERN, pipefail=True)
DEMAND = Demand(
    cpus=1,
    memory_bytes=2,
    per_node=AMOUNT,
    ranks=3,
    ranks_per_node=4,
    whole_nodes=5,
    launch="rank",
    max_cpus=6,
)
PYTHON = job.Python(executable=b"a", setup=b"b")
PARENT = job.Parent(chunk=1, offset=2, job=3, may_fail=True)
ESTIMATE = job.Estimate(cpus=1, seconds=2.5, upper_s=3.5, upper_bytes=4)
OUTPUT_FILE = OutputFile(name="a", size=2)
JOB_SPEC = job.JobSpec(
    command=COMMAND,
    directory=b"a",
    environment={b"b": b"c"},
    name="d",
    demand=DEMAND,
    timeout_s=5.5,
    grace_s=6.5,
    retries=7,
    priority=8,
    max_running=9,
    max_fails=10,
    cwd=PATTERN,
    env={b"k": PATTERN},
    stdout=PATTERN,
    stderr=PATTERN,
    python=PYTHON,
    after=(12,),
    after_any=(13,),
    after_each=(14,),
    entry="o",
    restartable=True,
    order="size",
    distribution="steal",
    batch=16,
)
CANCELS = records.Cancels(job=1, queued=2, tasks={3: 4})
ASSIGNMENT = records.Assignment(distribution="steal", tasks=1, lanes={"b": 3})
OUTCOME = Outcome(
    reason="unplaceable",
    exit_code=1,
    started=2.5,
    ended=3.5,
    max_rss_bytes=4,
    stdout=OUTPUT_FILE,
    stderr=OUTPUT_FILE,
    value=b"e",
)
WALLTIME = settings.Walltime(stops_at=1.5, usable_s=2.5)
PIECE = launcher_messages.Piece(node="a", host="b", ranks=3)
RANK_MAP = launcher_messages.RankMap(pieces=[PIECE], here=1, port=2)
TASK_RANGE = records.TaskRange(
    chunk=1,
    start=2,
    stop=3,
    generation=4,
    attempts=5,
    failures=6,
    crashes=Crashes.POISON,
    spec_id=8,
    start_order=9,
    lane=10,
    overflows=11,
)
CHUNK = job.Chunk(
    indexes=[(1, 2, 3)],
    rows=[[b"d"]],
    spec_id=5,
    names=["f"],
    parents={7: [PARENT]},
    start_orders=[8],
    estimates=[ESTIMATE],
    features=b"i",
)
STEAL_REQUEST = p.StealRequest(only_before=(1, 2), spare=AMOUNT, queued={3: 4}, unwanted=(5,))
ATTEMPT = launcher_messages.Attempt(id=1, index=2, number=3, values=[b"d"], rank_map=RANK_MAP)
JOB = records.Job(
    id=1,
    spec=JOB_SPEC,
    chunks=2,
    submitted=3.5,
    generation=4,
    cancels=CANCELS,
    superseded=True,
    revision=5,
    after_state="open",
    has_parents=False,
    open_in_epoch=6,
    excluded_nodes=("g",),
    assignment=ASSIGNMENT,
)
LAYOUT = records.Layout(starts=[1], sizes=[2], cores={"c": 4})
CHUNK_COUNTS = records.ChunkCounts(
    chunk=1,
    version=2,
    generation=3,
    batches=4,
    succeeded=5,
    failed=6,
    cancelled=7,
    stamp=8,
    skipped=9,
    waiting=10,
    first=11,
    size=12,
)
RESULT = records.Result(
    offset=1,
    generation=2,
    code=3,
    attempts=4,
    nodes=("e",),
    cpus=6,
    outcome=OUTCOME,
    more_output=((OUTPUT_FILE, OUTPUT_FILE),),
    origin=(7, 8),
    steals=9,
    backoffs=10,
    widths=(11,),
)
RUNNING = n.Running(job=1, chunk=2, offset=3, attempt=4, started=5.5, nodes=("f",), cpus=7)
QUEUED = n.Queued(job=1, ranges=[TASK_RANGE], reason="b", is_out_of_time=True)
COUNTERS = n.Counters(messages=1, steals=2, backoffs=3, stolen=4, finished=5)
STORED = wire.BlobRef(name=b"a", size=2)
SHELL = wire.ShellCall(args="a", check=True, text=False)

IN_MESSAGEPACK = {
    "view.Member": MEMBER,
    "view.Departure": DEPARTURE,
    "view.Step": STEP,
    "view.View": VIEW,
    "messages.Origin": z.Origin(name="a", incarnation=2, address="c"),
    "messages.Ping": z.Ping(
        view=1,
        asked=2.5,
        joining=MEMBER,
        stage="up",
        caught_up=((3, "d"),),
        undecided=True,
        hears=False,
    ),
    "messages.Pong": z.Pong(view=1, granted=2.5),
    "messages.AskView": z.AskView(view=1),
    "messages.Decided": z.Decided(view=1, decided=VIEW),
    "messages.Stepped": z.DecidedStep(view=1, step=STEP),
    "messages.Prepare": z.Prepare(view=1, ballot=(2, "c", 4)),
    "messages.Promise": z.Promise(
        view=1, ballot=(2, "c", 4), accepted=((5, "f", 7), VIEW), suspects=("h",)
    ),
    "messages.Accept": z.Accept(view=1, ballot=(2, "c", 4), proposal=VIEW),
    "messages.Accepted": z.Accepted(view=1, ballot=(2, "c", 4)),
    "messages.Position": POSITION,
    "messages.Survey": z.GetPosition(view=1, partition=2),
    "messages.Surveyed": z.PositionReply(view=1, partition=2, position=POSITION),
    "messages.Replicate": z.Replicate(
        view=1, partition=2, sequence=3, changes=[(b"d", b"e")], page=[(b"f", b"g")]
    ),
    "messages.Replicated": z.Replicated(view=1, partition=2, sequence=3),
    "messages.Request": z.Request(
        view=1, id=2, partition=3, service=4, body=b"e", floor=6, resent=True
    ),
    "messages.Reply": z.Reply(view=1, caller=("b", 3), id=4, body=b"e", refusal="f"),
    "messages.Parcel": z.LinkMessage(view=1, incarnation=2, sequence=3, body=b"d", lasting=True),
    "messages.Receipt": z.LinkAck(view=1, incarnation=2, through=3),
    "table.Lookup": table.Lookup(key=b"a"),
    "table.Insert": table.Insert(key=b"a", value=b"b"),
    "table.Remove": table.Remove(key=b"a"),
    "table.Append": table.Append(key=b"a", value=b"b"),
    "table.CompareSwap": table.CompareSwap(key=b"a", expected=b"b", value=b"c"),
    "table.Watch": table.Watch(key=b"a", seen=b"b"),
    "table.Refusal": table.Refusal(reason="a"),
    "paxos.Vote": Vote(view=1, promised=(2, "c", 4), accepted=((5, "f", 7), VIEW)),
    "hosting.Session": DedupRecord(floor=1, answers={2: b"c"}),
    "pattern.Slot": PLACEHOLDER,
    "pattern.Pattern": PATTERN,
    "command.Command": COMMAND,
    "resources.Amount": AMOUNT,
    "resources.Demand": DEMAND,
    "job.Python": PYTHON,
    "job.JobSpec": JOB_SPEC,
    "job.Parent": PARENT,
    "job.Estimate": ESTIMATE,
    "job.Chunk": CHUNK,
    "outcome.Blob": OUTPUT_FILE,
    "outcome.Outcome": OUTCOME,
    "records.Cancels": CANCELS,
    "records.Deal": ASSIGNMENT,
    "records.Job": JOB,
    "records.Layout": LAYOUT,
    "records.Tally": CHUNK_COUNTS,
    "records.Summary": records.Summary(
        total=1,
        version=2,
        succeeded=3,
        failed=4,
        cancelled=5,
        behind=6,
        skipped=7,
        waiting=8,
        is_open=True,
        counted=9,
    ),
    "records.Lot": TASK_RANGE,
    "records.Result": RESULT,
    "records.ChunkState": records.ChunkState(
        codes=bytearray(range(8)),
        generation=1,
        version=2,
        batches=3,
        generations={4: 5},
        attempts={6: 7},
        started_on={8: (9, "j", 11)},
        poison={12},
        is_lost=True,
        first=13,
        spec_id=14,
        has_parents=False,
        result_positions=[15],
        has_start_order=True,
    ),
    "settings.Term": WALLTIME,
    "settings.NodeSettings": settings.NodeSettings(
        capacity=AMOUNT, cpu_ids=(1,), gpu_ids=("b",), listen="c", pid=4
    ),
    "launching.Piece": PIECE,
    "launching.Team": RANK_MAP,
    "launching.Attempt": ATTEMPT,
    "parcels.Grant": p.Grant(ranges={1: [TASK_RANGE]}, is_stolen=True, inputs=CHUNK),
    "parcels.Holdings": p.HeldTasks(ranges={1: [TASK_RANGE]}),
    "parcels.Reported": p.HeldTasksSent(homes=("a",)),
    "parcels.Expect": p.ExpectHeldTasks(reporters=["a"]),
    "parcels.Cancelled": p.Cancelled(job=1, cancels=CANCELS),
    "parcels.Retried": p.Retried(job=1),
    "parcels.Halt": p.Halt(),
    "parcels.Halted": p.Halted(for_all=True),
    "parcels.Watch": p.WatchChunk(job=1, chunk=2, is_wanted=True),
    "parcels.Codes": p.ChunkCodes(job=1, chunk=2, generation=3, codes=b"d"),
    "parcels.Appetite": STEAL_REQUEST,
    "parcels.Probe": p.Probe(request=STEAL_REQUEST),
    "parcels.Load": p.Load(priority=1, tasks=2, free_cores=3),
    "parcels.Steal": p.Steal(request=STEAL_REQUEST),
    "parcels.Vacancy": p.IdleNotice(spare=AMOUNT),
    "parcels.Advert": p.WorkNotice(demand=DEMAND, priority=1, tasks=2),
    "parcels.Referral": p.StealHint(victim="a", priority=2, tasks=3),
    "parcels.Borrow": p.PermitRequest(job=1, limit=2, wanted=3, usable=4, change=5),
    "parcels.Lend": p.PermitGrant(job=1, limit=2, permits=3),
    "parcels.Recall": p.PermitRecall(job=1),
    "parcels.Reserve": p.Reserve(
        gang=1, round=2, precedence=(3, 4, 5), definition=6, demand=DEMAND
    ),
    "parcels.Offer": p.Offer(
        gang=1, round=2, ranks=3, attainable=4, wait_s=5.5, free_cores=6, port=7
    ),
    "parcels.Unreserve": p.Unreserve(gang=1, claim=2, horizon_s=3.5),
    "parcels.Vacant": p.ClaimReady(gang=1),
    "parcels.Start": p.StartPiece(gang=1, attempt=ATTEMPT, spec=JOB_SPEC),
    "parcels.Abort": p.AbortPiece(gang=1),
    "parcels.Relay": p.PieceToPiece(gang=1, source=2, target=3, data=b"d", to_holder=True),
    "parcels.PieceEnded": p.PieceEnded(
        gang=1, piece=2, ending="lost", outcome=OUTCOME, pressure="wanted"
    ),
    "parcels.PieceStarted": p.PieceStarted(gang=1, started=2.5),
    "requests.Get": r.Get(key=b"a"),
    "requests.Page": r.Page(items=[(b"a", b"b")], next=b"c"),
    "requests.Scan": r.Scan(prefix=b"a", start=b"b"),
    "requests.Erase": r.Erase(job=1, only_blobs=True),
    "requests.PutBlob": r.PutBlob(job=1, name=b"b", data=b"c"),
    "requests.NewJob": r.NewJob(name="a"),
    "requests.Attend": r.ClientPresent(owns=1),
    "requests.Leave": r.ClientLeaves(),
    "requests.Remember": r.PutHistory(name=b"a", entry=b"b"),
    "requests.Owned": r.GetFollowedJobs(),
    "requests.Commit": r.Commit(job=JOB, layout=LAYOUT),
    "requests.PutKinds": r.PutSpecs(job=1, specs={2: JOB_SPEC}),
    "requests.Description": r.SpecAndCancels(spec=JOB_SPEC, cancels=CANCELS),
    "requests.Describe": r.GetSpec(job=1, spec_id=2),
    "requests.Close": r.Close(job=1, total=2),
    "requests.Await": r.PollSummary(job=1, version=2),
    "requests.Cancel": r.Cancel(job=1, position=2, supersede=True, only_queued=False),
    "requests.Retry": r.Retry(job=1),
    "requests.Forget": r.Forget(job=1),
    "requests.SetAside": r.ExcludeNode(job=1, node="b"),
    "requests.Tallies": r.PutCounts(job=1, counts=[CHUNK_COUNTS]),
    "requests.PutChunks": r.PutChunks(job=1, chunks={2: CHUNK}),
    "requests.Release": r.Release(
        job=1,
        revision=2,
        generation=3,
        entry="d",
        after_state="open",
        cancels=CANCELS,
        assignment=ASSIGNMENT,
    ),
    "requests.Append": r.Append(job=1, number=2, chunk=CHUNK),
    "requests.Collected": r.NewResults(version=1, batches=[b"b"], codes=b"c"),
    "requests.Collect": r.PollResults(job=1, chunk=2, version=3, first_batch=4),
    "requests.Glimpse": r.PeekResult(job=1, chunk=2),
    "requests.Fetch": r.GetResults(job=1, chunk=2, offsets=[3]),
    "requests.Dismiss": r.CancelWaiting(job=1, chunk=2, offset=3),
    "requests.Starting": r.RecordStart(job=1, task_range=TASK_RANGE, started_on=(2, "c", 4)),
    "requests.Record": r.RecordResults(job=1, chunk=2, results=[RESULT], closed=[(TASK_RANGE, 3)]),
    "requests.Running": RUNNING,
    "requests.Queued": QUEUED,
    "requests.Counters": COUNTERS,
    "requests.NodeStatus": n.NodeStatus(
        has_lease=True,
        running=[RUNNING],
        queued=[QUEUED],
        counters=COUNTERS,
        free_cores=1,
        waiting=2,
        ready=3,
        complete=4,
    ),
    "requests.Inspect": n.GetStatus(queue_of=1),
    "requests.Withdraw": n.CancelQueued(job=1, chunk=2, offset=3),
    "requests.Stop": n.Stop(),
    "requests.Drain": n.Drain(),
    "requests.Compact": n.Compact(),
    "relays.Opened": piece_messages.Opened(),
    "relays.Puts": piece_messages.Puts(pairs={b"a": b"b"}),
    "relays.Barrier": piece_messages.Barrier(),
    "relays.Gone": piece_messages.Gone(rank=1),
    "relays.Execute": piece_messages.Execute(
        call=1, script=b"b", directory=b"c", variables={b"d": b"e"}
    ),
    "relays.Executed": piece_messages.Executed(call=1, exit_code=2, remark=b"c"),
    "relays.Succeeded": piece_messages.Succeeded(),
    "wire.Stored": STORED,
    "wire.Joined": wire.Joined(parts=[STORED]),
    "wire.Shell": SHELL,
    "wire.Place": wire.ResultRef(chunk=1, offset=2, shell=SHELL),
    "wire.Setup": wire.WorkerSetup(path=[b"a"], initializer=b"b"),
    "prediction.Sample": Sample(
        seconds=1.5, features={"b": 3.5}, task=4, cpus=5, node="f", memory_bytes=7
    ),
}
IN_JSON = {
    "view.View": VIEW,
    "settings.ClusterSettings": settings.ClusterSettings(
        epoch=1,
        lease_s=2.5,
        is_temporary=True,
        paused_below=3,
        neighbours="random",
        process=DEMAND,
        allocation="d",
        walltime=WALLTIME,
        stores="e",
    ),
    "beat.Beat": Heartbeat(
        host="a",
        machine="b",
        pid=3,
        born=4,
        owns_process=True,
        count=5,
        has_stopped=False,
        is_cut_off=True,
    ),
    "epoch.Away": PrivatePart(host="a", part="b"),
}
