"""Snakemake's own executor tests. test_snakemake.py runs them, in a process of their own.

Every test of `TestWorkflowsLocalStorageBase` runs. The module's other classes are excluded:

- `TestWorkflowsMinioPlayStorageBase` has the same workflows, and needs an S3 server.
- `TestReportBase` tests report plugins, and uses no executor but the local one.
"""

import snakemake.common.tests


class TestMatrix(snakemake.common.tests.TestWorkflowsLocalStorageBase):
    __test__ = True

    def get_executor(self):
        return "matrix"

    def get_executor_settings(self):
        return None
