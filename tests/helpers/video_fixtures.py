"""Synthetic videos in many containers, with the irregularities of real ones."""

from fractions import Fraction

import av
import numpy as np

from helpers.studies import make_indexed_frames


def make_panning_frames(frame_count, seed=0, size=(48, 64)):
    """Return uint8 RGB frames of random blocks that move one pixel in each frame."""
    blocks = np.random.default_rng(seed).integers(256, size=(size[0] // 8, size[1] // 8, 3), dtype=np.uint8)
    image = blocks.repeat(8, axis=0).repeat(8, axis=1)
    return np.stack([np.roll(image, shift, axis=1) for shift in range(frame_count)])


def encode_video(path, frames, codec="libx264", options=None, *, times_ms=None, with_audio=False, configure=None):
    """Encode RGB `frames` at 25 fps, or at `times_ms`. The audio is silence from time 0."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, options or {}, width=frames.shape[2], height=frames.shape[1])
        if times_ms is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        if configure:
            configure(stream)
        if with_audio:
            audio_stream = container.add_stream("aac", 48_000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 48_000), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 48_000, 0
            container.mux([*audio_stream.encode(silence), *audio_stream.encode()])
        for index, image in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
            if times_ms is not None:
                frame.pts, frame.time_base = times_ms[index], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_delayed_video(path, delay_ms=500):
    """Write 25 numbered frames at 25 fps, of which the first is shown `delay_ms` after the audio starts."""
    return encode_video(path, make_indexed_frames(25), times_ms=range(delay_ms, delay_ms + 1000, 40), with_audio=True)


def remux_video(source, target, first_packet=0):
    """Copy the video packets from `first_packet` on into the container that `target` names."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(source)) as input_file, av.open(str(target), "w") as output_file:
        stream = output_file.add_stream_from_template(input_file.streams.video[0])
        for packet in [packet for packet in input_file.demux(video=0) if packet.size][first_packet:]:
            packet.stream = stream
            output_file.mux(packet)
    return target


def decode_sequentially(path):
    """Return every frame as PyAV decodes it without seeking."""
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])
