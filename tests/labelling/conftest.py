import pytest

from testkit.images import write_color_dataset


@pytest.fixture(scope="module")
def create_image_directory(tmp_path_factory):
    """A function that writes a dataset in which each subdirectory's name is its true class."""
    return lambda images_per_class: write_color_dataset(
        tmp_path_factory.mktemp("pool") / "images", images_per_class, size=32
    )
