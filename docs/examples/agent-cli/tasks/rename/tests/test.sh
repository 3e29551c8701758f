if [[ ! -e draft.txt ]] && grep -qx "Dear Sam," final.txt; then
  reward=1
else
  reward=0
fi
echo $reward > "$SANDLOOP_VERIFIER/reward.txt"
