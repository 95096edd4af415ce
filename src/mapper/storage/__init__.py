"""Where files are: on a disk, or in an S3 bucket. `paths` is the way in."""
