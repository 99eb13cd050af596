/* Stand-ins for MPIs that ignore PMI-1, and a program to link to them.
 *
 * CRAY knows its rank only if the launcher has written the file that PALS_APINFO names. PMIX asks
 * the real PMIx library, and like MPICH goes on alone if that finds no server. DEAF is always alone.
 */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#ifdef PROGRAM
void MPI_Init(int *rank, int *size);

int main(int argc, char **argv) {
    int rank = 0, size = 1;
    MPI_Init(&rank, &size);
    printf("rank %d of %d\n", rank, size);
    return sleep(argc > 1 ? atoi(argv[1]) : 0);
}
#elif defined CRAY
void MPI_Init(int *rank, int *size) {
    if (getenv("PALS_APINFO") && access(getenv("PALS_APINFO"), R_OK) == 0) {
        *rank = atoi(getenv("PALS_RANKID"));
        *size = atoi(getenv("SLURM_STEP_NUM_TASKS"));
    }
}
#elif defined PMIX
#include <pmix.h>

void MPI_Init(int *rank, int *size) {
    pmix_proc_t me;
    pmix_value_t *value;
    pmix_status_t status = PMIx_Init(&me, NULL, 0);
    if (status == PMIX_ERR_UNREACH) return;
    if (status != PMIX_SUCCESS) exit(1);
    *rank = me.rank;
    me.rank = PMIX_RANK_WILDCARD;
    PMIx_Get(&me, PMIX_JOB_SIZE, NULL, 0, &value);
    *size = value->data.uint32;
    PMIx_Finalize(NULL, 0);
}
#else
void MPI_Init(int *rank, int *size) {}
#endif
