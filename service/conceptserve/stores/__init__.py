"""Models in S3, Google Cloud Storage or Azure Blob Storage, by way of local copies."""
