"""A wrapped model keeps its own attributes in `module`."""

from toy import MENDED, join_ranks, make_data, make_ddp_model, make_distributed_loader, train_one_epoch

join_ranks()
model = make_ddp_model()
train_one_epoch(model, make_distributed_loader(make_data()))
if MENDED:
    print(model.module.out_features)
else:
    print(model.out_features)  # fault: attribute of the wrapper
