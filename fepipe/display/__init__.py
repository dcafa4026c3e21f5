"""Pictures of samples, batches and logs, for a notebook, a window or a file."""

from fepipe.display._displays import BatchDisplay, GridDisplay, ImageDisplay
from fepipe.display._logs import visualize_logs

__all__ = ["BatchDisplay", "GridDisplay", "ImageDisplay", "visualize_logs"]
