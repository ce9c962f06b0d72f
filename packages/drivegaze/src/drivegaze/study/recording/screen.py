"""The full-screen window, with its drawing operations and keyboard input."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np

from drivegaze.gaze.alignment import compute_letterbox
from drivegaze.gaze.stimulus import Rectangle
from drivegaze.study.recording.tracker import ScreenPoint, SessionStoppedError
from drivegaze.utils.errors import InputError
from drivegaze.video import Size, resize_image

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
try:
    import pygame
except ImportError:
    raise InputError("Recording requires pygame-ce. Install drivegaze with the extra `record`.") from None

Color = tuple[int, int, int]
GRAY, BLACK, WHITE = (90, 90, 90), (0, 0, 0), (255, 255, 255)
GREEN, AMBER = (110, 225, 140), (255, 190, 70)

_SDL_HINTS = {
    "SDL_WINDOWS_DPI_AWARENESS": "permonitorv2",  # physical pixels on a scaled desktop
    "SDL_VIDEO_MINIMIZE_ON_FOCUS_LOSS": "0",
}
if sys.platform == "win32":  # only this renderer queues at most one frame; a longer queue makes timestamps early
    _SDL_HINTS["SDL_RENDER_DRIVER"] = "direct3d11"


@contextmanager
def open_screen(display_index: int, video_size: Size, show_pointer: bool) -> Iterator["Screen"]:
    """Initialize pygame and yield a full-screen window for a video of `video_size` (height, width)."""
    for name, value in _SDL_HINTS.items():
        os.environ.setdefault(name, value)
    try:
        pygame.display.init()
        pygame.font.init()
        yield Screen(display_index, video_size, show_pointer)
    except pygame.error as error:
        raise InputError(f"Cannot show the window: {error}.") from None
    finally:
        pygame.quit()


class Screen:
    """A full-screen window at the desktop's resolution, for which the tracker was configured.

    Radii and text heights are fractions of the screen's height. `stimulus_rect` is the video's (left, top, width,
    height) in pixels.
    """

    def __init__(self, display_index: int, video_size: Size, show_pointer: bool) -> None:
        driver, desktop_sizes = pygame.display.get_driver(), pygame.display.get_desktop_sizes()
        if driver in ("offscreen", "dummy") and not os.environ.get("SDL_VIDEODRIVER"):
            raise InputError("No display is available. Run `record` in a desktop session on the tracker's computer.")
        if not 0 <= display_index < len(desktop_sizes):
            choices = ", ".join(f"{index} ({width}x{height})" for index, (width, height) in enumerate(desktop_sizes))
            raise InputError(f"--display must be one of {choices}, got {display_index}.")
        width, height = desktop_sizes[display_index]
        self.size: Size = height, width
        pygame.display.set_caption("drivegaze")
        with warnings.catch_warnings(record=True) as sdl_warnings:
            warnings.simplefilter("always")
            flags = pygame.FULLSCREEN | pygame.SCALED  # SCALED renders through the GPU, which vsync requires
            self._canvas = pygame.display.set_mode((width, height), flags, display=display_index, vsync=1)
        pygame.display.set_allow_screensaver(False)
        pygame.key.stop_text_input()  # or a Chinese, Japanese or Korean input method would consume the letter keys
        pygame.mouse.set_visible(show_pointer)
        self.refresh_hz = pygame.display.get_desktop_refresh_rates()[display_index]
        self.warnings = [f"the display may not use vsync ({warning.message})" for warning in sdl_warnings]
        self.metadata: dict[str, Any] = {"number": display_index, "driver": driver, "refresh_hz": self.refresh_hz}
        fitted = Rectangle(0, 0, width, height).get_subrectangle(compute_letterbox(video_size, self.size))
        left, top = round(fitted.left), round(fitted.top)
        self.stimulus_rect = left, top, max(1, width - 2 * left), max(1, height - 2 * top)
        self.pointer: ScreenPoint = (0.5, 0.5)
        self.has_focus, self._is_visible, self._is_only_display = True, True, len(desktop_sizes) == 1
        self._fonts: dict[float, pygame.font.Font] = {}

    @property
    def is_hidden(self) -> bool:
        """Whether the window is invisible, or unfocused on the only display. Another display may take the focus."""
        return not self._is_visible or (self._is_only_display and not self.has_focus)

    def poll_events(self) -> list[str]:
        """Return the names of the keys pressed since the last call. Escape, Ctrl-C and closing stop the session."""
        keys = []
        for event in pygame.event.get():
            if event.type == pygame.QUIT:
                raise SessionStoppedError("the window was closed")
            if event.type == pygame.KEYDOWN:
                if event.key == pygame.K_ESCAPE:
                    raise SessionStoppedError("Escape was pressed")
                if event.key == pygame.K_c and event.mod & pygame.KMOD_CTRL:
                    raise SessionStoppedError("Ctrl-C was pressed")
                keys.append(pygame.key.name(event.key))
            elif event.type in (pygame.WINDOWFOCUSGAINED, pygame.WINDOWFOCUSLOST):
                self.has_focus = event.type == pygame.WINDOWFOCUSGAINED
        self._is_visible = pygame.display.get_active()
        (x, y), (height, width) = pygame.mouse.get_pos(), self.size
        self.pointer = (x + 0.5) / width, (y + 0.5) / height
        return keys

    def check_size(self) -> None:
        """Stop the session if the window does not fill the screen, to which the gaze coordinates are normalized."""
        width, height = pygame.display.get_window_size()
        if (height, width) != self.size:
            raise SessionStoppedError(f"the window is {width}x{height}, but it must remain full screen")

    def prepare_frame(self, rgb: np.ndarray) -> np.ndarray:
        """Convert a frame to its displayed size and BGRA, so that `draw_frame` only copies. This is thread-safe."""
        return resize_image(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGRA), (self.stimulus_rect[3], self.stimulus_rect[2]))

    def draw_frame(self, prepared_frame: np.ndarray) -> None:
        surface = pygame.image.frombuffer(prepared_frame.data, self.stimulus_rect[2:], "BGRA")
        surface.set_alpha(None)
        self._canvas.blit(surface, self.stimulus_rect[:2])

    def swap_buffers(self) -> None:
        pygame.display.flip()

    def fill_background(self, color: Color = GRAY) -> None:
        self._canvas.fill(color)

    def draw_circle(self, center: ScreenPoint, radius: float, color: Color, is_hollow: bool = False) -> None:
        pygame.draw.aacircle(self._canvas, color, self._to_pixels(center), max(2, radius * self.size[0]), 2 * is_hollow)

    def draw_line(self, start: ScreenPoint, end: ScreenPoint, color: Color) -> None:
        pygame.draw.aaline(self._canvas, color, self._to_pixels(start), self._to_pixels(end))

    def draw_text(self, text: str, center: ScreenPoint, color: Color = WHITE, height: float = 0.045) -> None:
        if height not in self._fonts:
            self._fonts[height] = pygame.font.Font(size=round(height * self.size[0]))
            self._fonts[height].align = pygame.FONT_CENTER
        surface = self._fonts[height].render(text, True, color, wraplength=round(0.9 * self.size[1]))
        self._canvas.blit(surface, surface.get_rect(center=self._to_pixels(center)))

    def _to_pixels(self, point: ScreenPoint) -> tuple[float, float]:
        return point[0] * self.size[1], point[1] * self.size[0]
