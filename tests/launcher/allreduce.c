/* Each rank adds rank + 1, and rank 0 prints "size=N sum=S".
 *
 * With the argument "abort" the last rank calls MPI_Abort with 7 instead, and with "desert" it
 * exits successfully without a word. The others then wait for it. With "wait" it never ends.
 */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, size, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    /* A rank that is still in MPI_Init would notice that another has left, and abort first. */
    MPI_Barrier(MPI_COMM_WORLD);
    if (argc > 1 && rank == size - 1) {
        if (strcmp(argv[1], "abort") == 0) MPI_Abort(MPI_COMM_WORLD, 7);
        if (strcmp(argv[1], "desert") == 0) return 0;
        if (strcmp(argv[1], "wait") == 0) pause();
    }
    int term = rank + 1;
    MPI_Allreduce(&term, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) printf("size=%d sum=%d\n", size, sum);
    MPI_Finalize();
    return 0;
}
