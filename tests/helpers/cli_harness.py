"""A harness that runs each command on small synthetic inputs, in a forked process into which faults can be injected.

To add a command, add a line to `COMMANDS`, create any new input in `Workspace`, and list in
`commands/test_bad_input.py` the replacement values that the command may accept. All others must be rejected.
"""

import ctypes
import io
import multiprocessing
import os
import pkgutil
import re
import resource
import shutil
import signal
import sys
import traceback
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from huggingface_hub import constants
from rich.text import Text

import drivegaze
from drivegaze.formats.generated_videos import write_png_sequence
from drivegaze.study.recording import calibration, playback
from drivegaze.utils import commands
from drivegaze.video import read_frames, write_video
from helpers import import_fixtures, tiny_scorers, tiny_tracker
from helpers.studies import ROAD_USERS, make_random_gaze, read_file_contents, write_block_study, write_log
from helpers.tiny_models import write_preset

_SCORER_OPTIONS = "--features=dinov2 --feature-weights dinov2 --clip-model clip --detector ./detr --no-cache"
_SCORER_OPTIONS += " --judge-model clip"
COMMANDS = {
    "demo": "drivegaze demo out --clips 1 --subjects 1 --size 160x90 --seed 0",
    "plan": "drivegaze plan --clips clips --annotations annotations.csv --out out --size 64x48 --minutes 1 --gap 0",
    "record": "drivegaze record plan --subject P01 --out out --tracker mouse --unattended --rate 250 --display 0",
    "inspect": "drivegaze inspect log.tsv",
    "build-maps": "drivegaze build-maps log.tsv --out out --clips clips --annotations annotations.csv --keep-names",
    "import videos": "drivegaze import videos clips --annotations annotations.csv --out out --fps 30",
    "import mmau": "drivegaze import mmau MM-AU --gaze-root Drive-Gaze --out out --workers 1",
    "import dada": "drivegaze import dada DADA2000 --out out --workers 1",
    "import bdda": "drivegaze import bdda BDDA --out out --workers 1",
    "import dreyeve": "drivegaze import dreyeve DREYEVE_DATA --out out --workers 1",
    "import trafficgaze": "drivegaze import trafficgaze TrafficGaze --out out --workers 1",
    "remove": "drivegaze remove two-subjects P02",
    "import n2a": "drivegaze import n2a accidents --unverified --annotations dataset --out out",
    "split": "drivegaze split two-subjects --seed 0 --overwrite",
    "upgrade": "drivegaze upgrade legacy/dataset --workers 1",
    "add-boxes": "drivegaze add-boxes two-subjects objects.csv --first-frame 0",
    "aoi": "drivegaze aoi dataset --out out/aoi.csv --boxes objects.csv --margin 1 --geometry 44deg --workers 1",
    "report": "drivegaze report dataset --out out/report.html --seed 0",
    "overlay": "drivegaze overlay dataset car bus --out out",
    "events": "drivegaze events dataset --out out/events.csv --event fixation --geometry 44deg",
    "validate": "drivegaze validate dataset --seed 0",
    "export": "drivegaze export dataset --out out --sigma 2 --radius 4 --window 50",
    "pack": "drivegaze pack dataset --out out --size 32x32 --quality 90",
    "train": "vidsyn train dataset --out out --preset models/tiny.toml --steps 1",
    "tune": "vidsyn train dataset --out out --from run --steps 1",
    "edit": "vidsyn edit run dataset --out out --swap bus:car --mask mask.png --preview --steps 2 --strength 0.5",
    "n2a": "vidsyn n2a run clips --out out --prompt crash --box boxes.csv --limit 1 --seed 0 --lossless",
    "t2v": "vidsyn t2v run --out out --prompts prompts.csv --guidance 2 --batch-size 2 --samples 1",
    "track": "vidsyn track still.mp4 --target 0.5,0.5 --start-frame 0 --frames 3 --stride 2 --out out/boxes.csv "
    "--preview out/boxes.mp4 --tracker ./sam2 --detector ./constant-detr",
    "export run": "vidsyn export run --out out",
    "fvd": "vidsyn-eval fvd edits --real clips --features=dinov2 --feature-weights dinov2 --frames 4 --no-cache",
    "clip": "vidsyn-eval clip clips --prompts prompts.csv --clip-model clip --batch-size 4 --no-cache",
    "tempc": "vidsyn-eval tempc edits --clip-model clip --no-cache",
    "direction": "vidsyn-eval direction edits --clip-model clip --no-cache",
    "afd": "vidsyn-eval afd edits --gaze dataset --detector ./detr --detector-size 32 --no-cache",
    "entity": "vidsyn-eval entity edits --judge-region frame --judge-model clip --no-cache",
    "background": "vidsyn-eval background edits --region frame --no-cache",
    "all": f"vidsyn-eval all edits --real clips --gaze dataset --report out/a.html --save out/a.json {_SCORER_OPTIONS}",
    "compare": "vidsyn-eval compare scores.json scores.json --name a --name b",
    "saliency": "vidsyn-eval saliency predictions --gaze dataset --split all --held-out 1 --workers 1 "
    "--save out/a.parquet --table out/a.csv --report out/a.html",
    "anticipation": "vidsyn-eval anticipation frames.csv --dataset pairs --split all",
    "differences": "vidsyn-eval differences accidents --out out --boxes boxes.csv",
}
"""Each command succeeds, and writes only to `out` unless it is in `MODIFIED_DATASETS`."""
MODIFIED_DATASETS = {
    "add-boxes": "two-subjects",
    "remove": "two-subjects",
    "split": "two-subjects",
    "upgrade": "legacy/dataset",
}
"""By command, the dataset that it modifies. `Workspace` restores it after each run."""
_LEGACY_FIXTURES = Path(__file__).parents[1] / "fixtures/format1"
_SETUP_COMMANDS = [
    "drivegaze plan --clips clips/car.mp4 --out plan --size 64x48 --gap 0",
    "vidsyn train dataset --out run --preset models/tiny.toml --steps 1 --cache training-cache",
    "vidsyn edit run dataset --out edits --split all --prompts swaps.csv",
    "vidsyn n2a run dataset --out accidents --split all --limit 2",
    "drivegaze import n2a accidents --unverified --annotations dataset --out pairs",
    f"vidsyn-eval all edits --save scores.json {_SCORER_OPTIONS}",
]
_PACKAGES = ("drivegaze", "vidsyn", "vidsyn_eval")
_LIBRARIES = ["helpers.cli_harness", "open_clip", "peft", "diffusers.pipelines.text_to_video_synthesis"]
_LIBRARIES += [f"diffusers.models.{name}" for name in ("unets", "autoencoders")]
_LIBRARIES += [f"transformers.models.{name}.modeling_{name}" for name in ("clip", "dinov2", "detr", "sam2_video")]
_TIMEOUT_S = 240
INTERRUPTED, CANNOT_MOUNT = 130, 77
_INPUT_ERROR, _USAGE_ERROR = 1, 2


class Outcome(NamedTuple):
    status: int | str
    """The exit status, or a description of a traceback, a timeout or a signal."""
    output: str
    """Standard output and standard error together."""

    @property
    def is_handled(self):
        """Whether the command succeeded, was interrupted, or failed with a message and no traceback."""
        is_explained = self.status in (0, INTERRUPTED) or bool(self.output)
        return isinstance(self.status, int) and is_explained and "Traceback" not in self.output

    def is_rejection_of(self, name):
        """Whether the command failed with a message that has `name`, an option or a path, as a complete word."""
        message = re.sub(r"(?m)^ *Usage: .*", "", self.output)
        is_named = re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", message)
        return self.is_handled and self.status in (_INPUT_ERROR, _USAGE_ERROR) and bool(is_named)


class Argument(NamedTuple):
    position: int
    """The index in the command's list of arguments."""
    value: str
    option: str | None
    """The option that takes `value`, or None for a positional argument."""


def parse_arguments(name):
    """Return the values in `COMMANDS[name]`. A positional argument must not directly follow a flag."""
    words = COMMANDS[name].split()
    return [
        Argument(position, word, previous_word if re.fullmatch(r"--[\w-]+", previous_word) else None)
        for position, (previous_word, word) in enumerate(pairwise(words[1:]), start=2)
        if not word.startswith("--")
    ]


def replace_argument(name, argument, value):
    """Return the arguments of `COMMANDS[name]` with `value` in place of `argument`."""
    words = COMMANDS[name].split()
    words[argument.position] = value
    return words


def _run_in_child(words, directory, setup, connection):
    os.chdir(directory)
    sys.argv, sys.stdout = list(words), io.StringIO()
    sys.stderr = sys.stdout
    os.environ["SDL_VIDEODRIVER"] = "dummy"  # `record` has no display and no subject, so its delays are shortened
    calibration.TARGET_ANIMATION_S = calibration.MEASUREMENT_S = calibration.UNATTENDED_PROMPT_S = 0.01
    playback.INITIAL_BLANK_S = 0.01
    os.environ["COLUMNS"] = "1000"  # or rich would wrap a usage error inside a path
    disable_hub()  # or a wrong path would be looked up as a model's id
    try:
        if setup:
            setup()
        commands.run_app(f"{words[0].replace('-', '_')}.cli")
    except SystemExit as system_exit:
        status = system_exit.code or 0
    except BaseException:
        status = traceback.format_exc()
    connection.send(Outcome(status, Text.from_ansi(sys.stdout.getvalue()).plain))  # CI services can force colors


def disable_hub():
    """Make Hugging Face's client work offline, with an empty cache."""
    constants.HF_HUB_OFFLINE, constants.HF_HUB_CACHE = True, "empty-hub-cache"


def limit_file_size(max_bytes):
    """Make a write beyond `max_bytes` fail part of the way, as on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, resource.RLIM_INFINITY))


def _mount_filesystem(source, target, filesystem, flags, options=""):
    if ctypes.CDLL(None).mount(os.fsencode(source), os.fsencode(target), filesystem.encode(), flags, options.encode()):
        sys.exit(CANNOT_MOUNT)


def mount_read_only(output_mode):
    """Mount the working directory read-only in this process. `output_mode` is `writable`, `read-only` or `full`."""
    new_namespace, private, bind, recursive, remount_read_only = 0x20000, 1 << 18, 4096, 16384, 33
    directory = Path.cwd()
    if sys.platform != "linux" or ctypes.CDLL(None).unshare(new_namespace):
        sys.exit(CANNOT_MOUNT)
    _mount_filesystem("", "/", "", private | recursive)
    (directory / "out").mkdir()
    if output_mode == "writable":
        _mount_filesystem("out", "out", "", bind)
    elif output_mode == "full":
        _mount_filesystem("tmpfs", "out", "tmpfs", 0, "size=4k")
        os.write(os.open(directory / "out", os.O_TMPFILE | os.O_WRONLY), bytes(4096))  # the directory stays empty
    _mount_filesystem(directory, directory, "", bind | recursive)
    _mount_filesystem("", directory, "", bind | remount_read_only)
    os.chdir(directory)


def interrupt_at_write(write_index):
    """Send SIGINT just before the `write_index`-th time that a file is opened for writing or renamed."""
    countdown = iter(range(write_index, -1, -1))

    def handle_event(event, arguments):
        is_write = event == "open" and isinstance(arguments[2], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_write or event == "os.rename") and next(countdown, None) == 0:
            os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.addaudithook(handle_event)


@cache
def _get_process_context():
    """Return a fork server that has imported everything, since the imports take ten times as long as a command."""
    modules = [
        module.name for name in _PACKAGES for module in pkgutil.walk_packages(import_module(name).__path__, f"{name}.")
    ]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*_LIBRARIES, *modules])
    return context


class Workspace:
    """A working directory with every input of `COMMANDS`."""

    def __init__(self, directory):
        self.directory, self.output_directory = write_block_study(directory), directory / "out"
        self._expected_outputs = {}
        write_preset(directory / "models")
        import_fixtures.write_all_downloads(directory)
        write_log(directory / "second.tsv", [("car", 0.4, make_random_gaze(9))], subject="P02")
        logs = [directory / "log.tsv", directory / "second.tsv"]
        drivegaze.build_maps(logs, directory / "two-subjects", clips=directory / "clips", keep_names=True)
        for name in ("dataset", "clips"):
            shutil.copytree(_LEGACY_FIXTURES / name, directory / "legacy" / name)
        for dataset in set(MODIFIED_DATASETS.values()):
            shutil.copytree(directory / dataset, directory / f"{dataset}-backup")
        for name in ("clip", "dinov2", "detr"):
            getattr(tiny_scorers, f"write_{name}")(directory / name)
        write_video(directory / "still.mp4", read_frames(directory / "clips/car.mp4", [0] * 4), 30)
        tiny_tracker.write_sam2(directory / "sam2")
        tiny_tracker.write_constant_detr(directory / "constant-detr")
        (directory / "objects.csv").write_text("clip_id,frame,object,kind,causal,x0,y0,x1,y1\ncar,0,1,car,1,0,0,1,1\n")
        (directory / "boxes.csv").write_text("x0,y0,x1,y1\n0.5,0.5,1,1\n")
        prompt_rows = "".join(f"{entity},a {entity} turns\n" for entity in ROAD_USERS)
        (directory / "prompts.csv").write_text(f"video,prompt\n{prompt_rows}")
        swap_rows = "".join(f"{entity},the ego-car hits a cyclist\n" for entity in ("car", "pedestrian", "cyclist"))
        (directory / "swaps.csv").write_text(f"video,prompt\n{swap_rows}")
        maps = np.random.default_rng(0).integers(0, 256, (12, 12, 16), np.uint8)
        write_png_sequence(directory / "predictions/car", maps)
        np.save(directory / "predictions/bus.npy", maps)
        shutil.copy(directory / "predictions/car/000000.png", directory / "mask.png")
        for command in _SETUP_COMMANDS:
            assert (outcome := self.run_command(command.split())).status == 0, outcome
        frames = drivegaze.open(directory / "pairs").frames[["clip_id", "frame"]]
        frames.assign(score=frames.frame / 4).to_csv(directory / "frames.csv", index=False)

    def start_command(self, words, setup=None):
        """Start a command after calling `setup` in its process, and return a function that waits for its outcome."""
        receiver, sender = _get_process_context().Pipe(duplex=False)
        process = _get_process_context().Process(target=_run_in_child, args=(words, self.directory, setup, sender))
        process.start()
        sender.close()

        def wait_for_outcome():
            try:
                outcome = receiver.recv() if receiver.poll(_TIMEOUT_S) else Outcome("timed out", "")
                process.join(_TIMEOUT_S)
                return outcome if process.exitcode == 0 else Outcome(f"{outcome.status}; did not exit", outcome.output)
            except EOFError:
                process.join()
                return Outcome(f"terminated with {process.exitcode}", "")
            finally:
                process.kill()

        return wait_for_outcome

    def run_command(self, words, setup=None):
        """Delete the output directory, run a command, and return its outcome."""
        shutil.rmtree(self.output_directory, ignore_errors=True)
        outcome = self.start_command(words, setup)()
        if dataset := MODIFIED_DATASETS.get(words[1]):
            shutil.rmtree(self.directory / dataset)
            shutil.copytree(self.directory / f"{dataset}-backup", self.directory / dataset)
        return outcome

    def read_output(self):
        """Return the contents of `out`, without hidden files and those whose bytes vary between equal runs."""
        excluded = re.compile(r"(^|/)\.|tfevents|checkpoint")
        return {
            name: data for name, data in read_file_contents(self.output_directory).items() if not excluded.search(name)
        }

    def get_expected_output(self, name):
        """Return what `COMMANDS[name]` writes without a fault."""
        if name not in self._expected_outputs:
            assert (outcome := self.run_command(COMMANDS[name].split())).status == 0, outcome
            self._expected_outputs[name] = self.read_output()
        return self._expected_outputs[name]

    def list_inputs(self, name):
        """Return the arguments of `COMMANDS[name]` that are input paths."""
        return [
            argument
            for argument in parse_arguments(name)
            if Path(argument.value).parts[0] != "out" and (self.directory / argument.value).exists()
        ]


@contextmanager
def modify_file(path: Path, transform):
    """Replace the file's bytes with `transform` of them, and restore them on exit."""
    original = path.read_bytes()
    path.write_bytes(transform(original))
    try:
        yield
    finally:
        path.write_bytes(original)
