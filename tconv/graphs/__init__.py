"""The rewriting of a graph's layers: Dynamo's for `backend="tconv"`, and an exported one's for `lower`."""
