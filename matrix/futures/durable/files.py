"""Whether the files of an earlier run's command are still as they were."""

from matrix.formats.stamps import Stamper
from matrix.model.job import JobSpec
from matrix.model.outcome import FileStamps, Stamps
from matrix.model.paths import FileQuery, absolute, input_query, paths_of


def stamps_now(cluster_dir: bytes, spec: JobSpec, row: list[bytes]) -> FileStamps:
    stamper, outputs = Stamper(cluster_dir), paths_of(spec.outputs, 0, row)
    inputs: Stamps = {
        path: stamper.stamp(input_query(spec.directory, path, outputs))
        for path in paths_of(spec.inputs, 0, row)
    }
    written = {path: stamper.stamp(FileQuery(absolute(spec.directory, path))) for path in outputs}
    return FileStamps(inputs, written)
