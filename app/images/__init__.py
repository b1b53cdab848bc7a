"""Decoding of encoded images into sRGB crops, with the EXIF orientation applied."""
