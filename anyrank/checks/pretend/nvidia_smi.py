"""A program that answers as `nvidia-smi` would on a machine with two idle GPUs. Scripts ask it to count or choose them.

It imports nothing of anyrank, so that it starts at once.
"""

import argparse

GPU_NAME = "Pretend GPU"
GPU_COUNT = 2
GPU_INDICES = [str(index) for index in range(GPU_COUNT)]
MEBIBYTES = 40 * 1024
UNITS = {"memory": " MiB", "utilization": " %", "power": " W"}


def describe(index: str) -> dict[str, object]:
    values: dict[str, object] = {"index": index, "count": GPU_COUNT, "name": GPU_NAME, "uuid": f"GPU-{index}"}
    return values | {"memory.total": MEBIBYTES, "memory.free": MEBIBYTES, "compute_cap": "8.0"}


def print_query(fields: list[str], indices: list[str], output_format: str) -> None:
    if "noheader" not in output_format:
        print(", ".join(fields))
    for index in indices:
        cells = []
        for field in fields:
            value = describe(index).get(field.removeprefix("gpu_"), 0)
            unit = "" if "nounits" in output_format else UNITS.get(field.partition(".")[0], "")
            cells.append(f"{value}{unit}")
        print(", ".join(cells))


def main() -> None:
    parser = argparse.ArgumentParser("nvidia-smi", allow_abbrev=False)
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-q", "--query", action="store_true")
    parser.add_argument("-i", "--id", default=",".join(GPU_INDICES))
    parser.add_argument("--query-gpu")
    parser.add_argument("--query-compute-apps")
    parser.add_argument("--format", default="csv")
    flags, _ = parser.parse_known_args()
    indices = flags.id.split(",")

    if flags.query_gpu:
        print_query([field.strip() for field in flags.query_gpu.split(",")], indices, flags.format)
    elif flags.query_compute_apps:
        print_query(flags.query_compute_apps.split(","), [], flags.format)
    elif flags.query:
        for index in indices:
            print(f"GPU 00000000:0{index}:00.0\n    FB Memory Usage")
            for name, size in (("Total", MEBIBYTES), ("Reserved", 0), ("Used", 0), ("Free", MEBIBYTES)):
                print(f"        {name:<34}: {size} MiB")
    elif flags.list_gpus:
        for index in indices:
            print(f"GPU {index}: {GPU_NAME} (UUID: GPU-{index})")
    else:
        for index in indices:
            print(f"|   {index}  {GPU_NAME}   |   0MiB / {MEBIBYTES}MiB |   0%   Default |")


if __name__ == "__main__":
    main()
