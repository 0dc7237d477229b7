# Runs in the task, as its user: serves one SSH connection on standard input and output.
# $1 is the client's public key.
set -e

# sshd gives a session a new environment, so save the task's, without what describes a session.
unset TERM PWD OLDPWD SHLVL SSH_AUTH_SOCK SSH_CLIENT SSH_CONNECTION SSH_ORIGINAL_COMMAND SSH_TTY
set -- "$1" "$(export -p)"
# The libraries of a conda environment, for one, would break the system's sshd.
unset LD_LIBRARY_PATH LD_PRELOAD
PATH=/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/sbin:/usr/local/bin:$PATH

if ! sshd=$(command -v sshd); then
  echo "error: task $BERTH_TASK has no sshd" >&2
  echo "  help: install openssh-server on $BERTH_AGENT, or in the task's image if it has one;" \
    "or use \`berth exec -it $BERTH_TASK -- sh\`" >&2
  exit 127
fi
for sftp in /usr/lib/openssh /usr/libexec/openssh /usr/lib/ssh /usr/libexec/ssh /usr/libexec; do
  [ ! -x $sftp/sftp-server ] || break
done

# /dev/shm is the task's own.
dir=$(mktemp -d /dev/shm/berth-ssh.XXXXXX)
ssh-keygen -q -t ed25519 -N '' -f "$dir/host_key" </dev/null >&2
printf '%s\n' "$1" >"$dir/authorized_keys"
# The shell is not a login shell, because /etc/profile would replace the task's PATH.
printf '%s\n' 'set -- "$SHELL"' "$2" \
  'exec "$1" ${SSH_ORIGINAL_COMMAND:+-c} ${SSH_ORIGINAL_COMMAND:+"$SSH_ORIGINAL_COMMAND"}' \
  >"$dir/session"
# This script is killed when its client leaves, and could not clean up then. So it deletes the
# files now, and holds them open.
exec 3<"$dir/host_key" 4<"$dir/authorized_keys" 5<"$dir/session"
rm -r "$dir"

"$sshd" -i -e -f /dev/null -h /proc/$$/fd/3 -o AuthorizedKeysFile=/proc/$$/fd/4 \
  -o "ForceCommand=exec /bin/sh /proc/$$/fd/5" -o "Subsystem=sftp $sftp/sftp-server" \
  -o AuthenticationMethods=publickey -o StrictModes=no -o LogLevel=ERROR \
  -o PrintMotd=no -o PrintLastLog=no
# A shell may replace itself with its last command, and sshd would close those files.
exit
