if [[ ! -e old.log && -f new.log ]]; then
  reward=1
else
  reward=0
fi
echo $reward > "$SANDLOOP_VERIFIER/reward.txt"
