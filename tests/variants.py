"""Small runs of the zoo's other networks and losses."""

from files import small_rated_set, small_scan_set
from toys import SMALL_DATA

MIXTURE = "--model uvae --probabilistic --size 20x18 --width 2 --samples 4 --flip both"
PROBABILISTIC = f"{MIXTURE} --kl-warmup 5"
VOLUMES = "--model uvae --size 10x12x8 --width 2 --flip both --val-every 4"
IMAGES = "--model snn --time-steps 5 --threshold 0.2 --widths 4 --kernel-size 3 --rotate 20 --erase 0.3"
VARIANTS = {
    "mixture": ("rated", MIXTURE),
    "independent": ("rated", f"{MIXTURE} --mixture 2 --no-stratified"),
    "probabilistic": ("rated", PROBABILISTIC),
    "stratified": ("rated", f"{PROBABILISTIC} --stratified"),
    "thresholds": ("rated", f"{PROBABILISTIC} --unet-only"),
    "shallow": ("rated", "--model uvae --size 32 --width 2 --depth 1 --kl-warmup 5 --flip horizontal"),
    "volumes": ("scans", VOLUMES),
    "latent volumes": ("scans", f"{VOLUMES} --latent 2 --spacing 1.5"),
    "rate": (
        "hebbian",
        f"{IMAGES} --coding rate --hidden 9 --loss ce_rate --reset zero --learn-threshold",
    ),
    "direct": ("hebbian", f"{IMAGES} --coding direct --loss ce_max_membrane --learn-beta --pool average"),
    "window": ("snn", "--model snn --time-steps 5 --threshold 0.2 --start 100 --duration 800 --loss mse_membrane"),
    "nir": ("snn", "--model snn --nir --time-steps 5 --threshold 0.1"),
    "twin": ("hebbian", "--model hebbian --twin --min-hebbian-steps 5 --size 8"),
}


def variant_flags(tmp_path_factory):
    """Write the data, and return a function from a variant's name to its flags."""
    folders = SMALL_DATA | {
        "rated": small_rated_set(tmp_path_factory.mktemp("rated")),
        "scans": small_scan_set(tmp_path_factory.mktemp("scans")),
    }

    def flags(variant):
        data, words = VARIANTS[variant]
        return [*words.split(), "--data", folders[data], "--batch-size", 4, "--epochs", 3, "--log-every", 1]

    return flags
