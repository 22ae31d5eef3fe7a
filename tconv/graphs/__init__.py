"""`torch.compile(model, backend="tconv")`: a pass over Dynamo's graph, before autograd and Inductor."""
