"""Model architectures and checkpoint loading. This package has no dependency on HTTP code."""
