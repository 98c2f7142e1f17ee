from torch.distributed.fsdp import FullyShardedDataParallel
from toy import Net, device, fit

fit(FullyShardedDataParallel(Net(), device_id=device))
