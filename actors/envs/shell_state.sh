# Makes a new bash go on where the last one ended, and note its own state when it ends.
# The state is a file of commands. A NUL ends each part, so that one which is cut or broken costs only itself.
# The agent's functions may have any name, hence `builtin`. Given: __sandloop_folder, where the agent begins.

__sandloop_file=$HOME/.sandloop-shell
__sandloop_spare=${TMPDIR:-/tmp}/.sandloop-shell
__sandloop_default_options=$BASHOPTS
__sandloop_exit_trap=
__sandloop_trap_is_due=
__sandloop_ended=
__sandloop_job=
# The variables with which each new bash starts, and which the agent may have unset.
__sandloop_given=

# It is the last thing that its shell does, so it may unset whatever must not carry over.
__sandloop_print() {
  # The folder may have been renamed.
  [[ ${PWD-} -ef . ]] || builtin cd -P .
  builtin printf 'cd -- %q || cd -- %q\n' "${PWD:-$__sandloop_folder}" "$__sandloop_folder"
  for ((__sandloop_at = ${#DIRSTACK[@]} - 1; __sandloop_at > 0; __sandloop_at--)); do
    builtin printf 'pushd -n -- %q\n' "${DIRSTACK[__sandloop_at]}"
  done
  builtin umask -p
  for __sandloop_name in c n s; do
    builtin printf 'ulimit -S%s ' "$__sandloop_name"
    builtin ulimit "-S$__sandloop_name"
  done
  builtin trap -p HUP INT QUIT TERM USR1 USR2 ALRM PIPE
  builtin printf '__sandloop_exit_trap=%q __sandloop_job=%q ' "$__sandloop_exit_trap" "${!:-$__sandloop_job}"
  builtin printf '__sandloop_given=%q\nset --' "$__sandloop_given"
  (($#)) && builtin printf ' %q' "$@"
  builtin printf '\nshopt -s extglob\n'
  # With these as they were, the agent can always submit, and undo the rest.
  builtin unalias builtin echo trap unalias unset
  builtin unset -f echo exit trap unalias unset
  builtin alias -p

  # Options that end or clutter a command are left out.
  __sandloop_options="builtin shopt -u extglob ${__sandloop_default_options//:/ }; builtin shopt -s ${BASHOPTS//:/ }"
  for __sandloop_name in allexport errtrace functrace noclobber noglob physical pipefail; do
    [[ -o $__sandloop_name ]] && __sandloop_options+="; builtin set -o $__sandloop_name"
  done
  builtin set -- "$__sandloop_options" "$__sandloop_given"

  builtin unset -v "${!__sandloop@}" BASH_{ALIASES,ARGV0,CMDS,COMMAND,EXECUTION_STRING,MONOSECONDS,SUBSHELL,XTRACEFD}
  builtin unset -v BASHPID DIRSTACK EPOCH{REALTIME,SECONDS} FUNCNAME GROUPS HISTCMD LINENO POSIXLY_CORRECT
  builtin unset -v RANDOM SECONDS SRANDOM __script # The last is the backends'.
  builtin printf '\0unset -v %s OLDPWD\n' "$2"
  builtin declare -p
  builtin printf '\0'

  if builtin compgen -A function -X '__sandloop*' >/dev/null; then
    # Bash waits for a pipeline. A process substitution could outlive it, and pass for a process of the agent's.
    builtin compgen -A function -X '__sandloop*' | while builtin read -r __sandloop_name; do
      builtin declare -f -- "$__sandloop_name"
      builtin printf '\0'
    done
    builtin declare -Fx
  fi
  # Options come last, since they change how the rest is read.
  builtin printf '\0%s\0' "$1"
}

__sandloop_return() {
  builtin return "$1"
}

# Takes the exit code and the shell's arguments.
__sandloop_leave() {
  unset -f builtin
  builtin unset -v FUNCNEST
  builtin set +euvx
  builtin trap - ERR DEBUG RETURN
  __sandloop_action=
  # The agent's shell lives on, so its EXIT trap is due only at `exit`, or if the command that set it is cut short.
  if [[ ! $__sandloop_ended && $__sandloop_trap_is_due ]]; then
    builtin eval "__sandloop_words=($__sandloop_exit_trap)"
    __sandloop_action=${__sandloop_words[2]#-}
    __sandloop_exit_trap=
  fi
  if [[ ! -w $__sandloop_file && (-e $__sandloop_file || ! -w ${__sandloop_file%/*}) ]]; then
    __sandloop_file=$__sandloop_spare
  fi
  # A subshell costs as much as a small command. It is needed only to keep the state whole for the agent's trap.
  if [[ $__sandloop_action ]]; then
    (__sandloop_print "${@:2}") >|"$__sandloop_file"
  else
    builtin trap '' XFSZ
    __sandloop_print "${@:2}" >|"$__sandloop_file"
  fi
  builtin return "$1"
}

__sandloop_guard() {
  builtin trap '{ \__sandloop_leave $? "$@" && \builtin :; } &>/dev/null
    \builtin eval "$__sandloop_action"' EXIT
}

__sandloop_finish() {
  unset -f builtin
  builtin unset -v FUNCNEST
  builtin set +euvx
  __sandloop_ended=$1
  builtin shift
  __sandloop_guard
  builtin exit "$__sandloop_ended"
}

# A shell has one EXIT trap, and ours must stay in place. So the agent's is kept in a variable.
trap() {
  {
    builtin local __sandloop_code __sandloop_name
    if ((BASHPID == $$)); then
      builtin trap - EXIT
      builtin eval "${__sandloop_exit_trap:+\\builtin $__sandloop_exit_trap}"
    fi
    builtin trap "$@" 2>&9 && __sandloop_code=0 || __sandloop_code=$?
    if ((BASHPID == $$)); then
      __sandloop_name=$(builtin trap -p EXIT)
      [[ $__sandloop_name == *__sandloop_leave* ]] && __sandloop_name=
      [[ $__sandloop_name == "$__sandloop_exit_trap" ]] || __sandloop_trap_is_due=yes
      __sandloop_exit_trap=$__sandloop_name
      __sandloop_guard
    fi
    # When a function returns, bash runs a RETURN trap that it set, and puts back those of these that it cleared.
    [[ ${1-} == -- ]] && builtin shift
    for __sandloop_name in "${@:2}"; do
      case $1:${__sandloop_name^^} in
        -:ERR | -:DEBUG | -:RETURN) builtin trap '' "$__sandloop_name" ;;
        -?:*) ;;
        *:RETURN)
          builtin printf -v __sandloop_name '{ \\builtin trap -- %q RETURN; } 2>/dev/null' "$1"
          builtin trap -- "$__sandloop_name" RETURN
          ;;
      esac
    done
    builtin return "$__sandloop_code"
  } 9>&2 2>/dev/null
}

__sandloop_watch_exit() {
  exit() {
    { builtin set -- "${1-$?}" && builtin set +x && __sandloop_trap_is_due=yes; } 2>/dev/null
    builtin exit "$1"
  }
}

__sandloop_source=$__sandloop_file
[[ $__sandloop_spare -nt $__sandloop_file ]] && __sandloop_source=$__sandloop_spare
if [[ -s $__sandloop_source ]]; then
  while IFS= builtin read -rd '' __sandloop_part; do
    builtin eval "$__sandloop_part"
  done <"$__sandloop_source" &>/dev/null
  builtin unset -v __sandloop_part
  [[ $__sandloop_exit_trap ]] && __sandloop_watch_exit
else
  # Made now, since the agent's umask could make it unreadable.
  { : >>"$__sandloop_file"; } 2>/dev/null
  __sandloop_given=$(compgen -e)
  __sandloop_given=${__sandloop_given//$'\n'/ }
  cd -- "$__sandloop_folder"
  shopt -s expand_aliases
fi

__sandloop_guard
