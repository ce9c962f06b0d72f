"""The CPU time and bit rate of rendering playlists, to estimate the cost of a study from a few of its clips.

    uv run benchmarks/planning.py CLIPS_DIRECTORY

The CPU time includes reading the clips and the decoder's threads, and depends little on other load on the machine.
"""

import argparse
import tempfile
import time
from pathlib import Path

from drivegaze.study.planning import plan_study

FPS = 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clips", type=Path, help="Render playlists of the clips in this directory.")
    clips = parser.parse_args().clips
    print("| `--size` | frames | ms per frame | Mbit/s |\n|---|---|---|---|")
    for height, width in ((1080, 1920), (720, 1280)):
        with tempfile.TemporaryDirectory() as output_directory:
            start_s = time.process_time()
            plan = plan_study(output_directory, clips=clips, size=(height, width), playlist_fps=FPS, workers=1)
            cpu_ms = 1000 * (time.process_time() - start_s)
            size_mbit = 8 * sum(path.stat().st_size for path in Path(output_directory).glob("playlists/*.mp4")) / 1e6
        frame_count = sum(entries[0].playlist_frames for entries in plan.playlists.values())
        print(
            f"| {width}x{height} | {frame_count} | {cpu_ms / frame_count:.0f} | {size_mbit * FPS / frame_count:.0f} |"
        )


if __name__ == "__main__":
    main()
