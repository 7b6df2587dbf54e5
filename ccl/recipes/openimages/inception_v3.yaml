# InceptionV3 on OpenImages30k (Table IV). The paper gives no settings for it, so these are ILSVRC's.
extends: ilsvrc/inception_v3
