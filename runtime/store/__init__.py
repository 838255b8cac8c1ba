"""Where uploads and settings are kept: a folder or an S3 bucket, which replicas may share."""
