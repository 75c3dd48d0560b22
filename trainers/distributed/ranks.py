"""What a launcher has told this process about the ranks. This needs no torch."""

import os


def launched_world_size() -> int:
    return int_from_env("WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", default=1)


def local_world_size() -> int:
    return int_from_env("LOCAL_WORLD_SIZE", "MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", default=1)


def local_rank() -> int:
    return int_from_env("LOCAL_RANK", "MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", default=0)


def int_from_env(*variables: str, default: int) -> int:
    for variable in variables:
        if variable in os.environ:
            return int(os.environ[variable])
    return default
