package sidecar

import (
	"errors"
	"fmt"
	"os/user"
	"strconv"
)

// A User is never root, and has no supplementary groups.
type User struct{ UID, GID int }

// overflowID is the kernel's own "nobody".
const overflowID = 65534

// Nobody is the user that Nomad gives a task's directories to.
func Nobody() User {
	if nobody, err := LookupUser("nobody"); err == nil {
		return nobody
	}
	return User{overflowID, overflowID}
}

// LookupUser takes a name from /etc/passwd, or any number.
func LookupUser(name string) (User, error) {
	account, err := user.Lookup(name)
	if _, notNumber := strconv.ParseUint(name, 10, 31); err != nil && notNumber == nil {
		if account, err = user.LookupId(name); err != nil {
			account, err = &user.User{Uid: name, Gid: name}, nil
		}
	}
	if err != nil {
		return User{}, errors.New("this node has no such user")
	}
	uid, uidErr := strconv.Atoi(account.Uid)
	gid, gidErr := strconv.Atoi(account.Gid)
	if err := errors.Join(uidErr, gidErr); err != nil {
		return User{}, fmt.Errorf("its ids cannot be read: %w", err)
	}
	if uid <= 0 || gid <= 0 {
		return User{}, errors.New("Envoy never runs as root or in root's group") //nolint:staticcheck // a name
	}
	return User{uid, gid}, nil
}
