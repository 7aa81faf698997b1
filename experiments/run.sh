#!/usr/bin/env bash
# Writes experiments/results again, from a data folder laid out as in README.md.
set -euo pipefail
data=$(cd "$1" && pwd)
cd "$(dirname "$0")"
pcos=("$data/pcos/PCOS_data_without_infertility.xlsx" --target "PCOS (Y/N)")

python soumare_tumours.py "$data"/expression/*.csv.gz --target class > results/tumours.md

python gupta.py "${pcos[@]}" --splits 10 --figure results/pcos.png > results/pcos.md

{
  echo "# Dropout beside L2"
  python dropout_versus_l2.py "${pcos[@]}" --figure results/dropout-versus-l2.png
  printf '\n![Along the way, on PCOS](dropout-versus-l2.png)\n'
  for file in "$data"/expression/*.csv.gz; do
    python dropout_versus_l2.py "$file" --target class --epochs 100
  done
} > results/dropout-versus-l2.md

python relu_kinks.py --figure results/by-layer.png > results/relu-kinks.md

python stand_ins.py --figure results/stand-ins.png > results/stand-ins.md

python pretrained.py --figures results > results/pretrained.md

{
  echo "# Dropout without sampling"
  python without_sampling.py "${pcos[@]}" --penalties exact gaussian taylor
  python without_sampling.py "$data/expression/singh.csv.gz" --target class
  python without_sampling.py "$data/expression/singh.csv.gz" --target class --keep 0.02
  python without_sampling.py "${pcos[@]}" --hidden 100
  python without_sampling.py digits --keep 0.3
  python without_sampling.py digits --hidden 64 64 --figure results/without-sampling.png
  printf '\n![Held-out curves on the digits](without-sampling.png)\n'
} > results/without-sampling.md

python soumare_ancestry.py "$data/1000genomes/1kg_phase3.bed" --target pop \
  --labels "$data/1000genomes/integrated_call_samples_v3.20130502.ALL.panel" > results/ancestry.md
