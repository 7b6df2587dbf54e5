extends: cub/resnet18-quick
